"""What `muster diagnose` reads: results folders, and anybody's logs."""

from __future__ import annotations

import gzip
import os
import sys
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from muster.core import debug
from muster.core.errors import InputError
from muster.core.mask import Mask
from muster.core.record import Failure
from muster.core.text import decode
from muster.diagnosis.logs import diagnose_logs
from muster.store.files import Store

_PIECE, _PIECES = 1 << 20, 32  # a failure is near the end of a log, so only that is read
_LOG_SUFFIXES = {".log", ".out", ".err", ".txt", ".stdout", ".stderr"}


def diagnose_paths(paths: Sequence[Path]) -> list[tuple[str, Failure]]:
    """A failure for each failed run of Muster's, by its label, and one for all the other logs."""
    found: list[tuple[str, Failure]] = []
    logs: list[Path] = []
    for path in paths:
        if (path / "run.json").is_file():
            found += _recorded(Store(path.resolve().parents[1]), [path.resolve().name])
        elif path.is_dir() and (manifest := Store(path).load_manifest()):
            found += _recorded(Store(path), [run.id for run in manifest.runs])
        else:
            logs += _logs_in(path) if path.is_dir() else [path]
    if logs:
        found.append(("", diagnose_logs((str(path), _shown(path)) for path in logs)))
    return found


def _recorded(store: Store, ids: list[str]) -> Iterator[tuple[str, Failure]]:
    for record in filter(None, map(store.load, ids)):
        if record.failure:
            yield record.run.label, record.failure


def _logs_in(folder: Path) -> list[Path]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    logs = [
        path
        for path in files
        if path.name in ("stdout", "stderr") or not _LOG_SUFFIXES.isdisjoint(path.suffixes)
    ]
    if not logs:
        raise InputError(f"{folder} has no .log, .out, .err or .txt file. Name the logs.")
    return logs


def _shown(path: Path) -> list[str]:
    return Mask.for_file(path).show(_text(path)).split("\n")


def _text(path: Path) -> str:
    try:
        if str(path) == "-":
            return _last_lines(sys.stdin.buffer)
        with path.open("rb") as file:
            if file.peek(2)[:2] == b"\x1f\x8b":
                return _last_lines(gzip.open(file))  # type: ignore[arg-type]
            if file.seekable():
                file.seek(max(0, os.fstat(file.fileno()).st_size - _PIECE * _PIECES))
            return _last_lines(file)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}.") from None


def _last_lines(file: IO[bytes]) -> str:
    pieces: deque[bytes] = deque(maxlen=_PIECES * 128)
    try:
        while piece := file.read(_PIECE // 128):
            pieces.append(piece)
    except (EOFError, zlib.error) as error:
        debug.trace(error)  # a job that is killed leaves its compressed log cut off
    return decode(b"".join(pieces))
