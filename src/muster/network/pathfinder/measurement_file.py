"""The file that a measurement is saved in, while it goes on and when it has ended."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

from muster.core.codec import digest
from muster.core.errors import InputError
from muster.core.files import write_text
from muster.core.text import read_text
from muster.network.pathfinder import saved
from muster.network.pathfinder.order import difference

Document = dict[str, Any]


class MeasurementFile:
    """A finished file stays as it is until the next measurement has finished too, because runs may
    be using it. Progress then goes to FILE.partial."""

    def __init__(self, path: Path, hosts: list[str], inside: bool, fresh: bool) -> None:
        """`inside` is for the devices of one host. Raises InputError for another's file."""
        self.path = path
        self._hosts, self._inside = hosts, inside
        self._partial = path.with_name(f"{path.name}.partial")
        self._next_save = 0.0
        if not path.parent.is_dir():
            raise InputError(f"the folder {path.parent} does not exist. Choose another --out.")
        self._in_place = not _has_content(path)
        self._old = {} if fresh else {file: self._read(file) for file in (path, self._partial)}
        if self._old.get(path):
            self._in_place = self._old[path].get("finished") is False
        elif fresh and not self._in_place:
            saved.parse(_text(path), path, "--out")  # --fresh is no licence to overwrite any file

    @classmethod
    def default(cls, stem: str, hosts: list[str], inside: bool, fresh: bool) -> MeasurementFile:
        """STEM.json, unless that is taken by something else."""
        try:
            cls(Path(f"{stem}.json"), hosts, inside, fresh=False)
        except InputError:
            stem = f"{stem}-{digest(sorted(hosts))[:6]}"
        return cls(Path(f"{stem}.json"), hosts, inside, fresh)

    def earlier(self, reuse: bool) -> Document:
        """What to go on from: an unfinished measurement, or with `reuse` a finished one."""
        whole, partial = self._old.get(self.path, {}), self._old.get(self._partial, {})
        return partial or (whole if reuse or self._in_place else {})

    def save_progress(self, content: Callable[[], Document], now: bool = False) -> None:
        """Often, but never so often that a large file slows the measurement down."""
        began = time.monotonic()
        if now or began >= self._next_save:
            target = self.path if self._in_place else self._partial
            self._write(target, {"finished": False, "ring": [], **content()})
            self._next_save = time.monotonic() + 20 * (time.monotonic() - began)

    def finish(self, content: Document) -> Document:
        document = self._write(self.path, {"finished": True, **content})
        self._partial.unlink(missing_ok=True)
        return document

    def _read(self, path: Path) -> Document:
        if not _has_content(path):
            return {}
        document = saved.parse(_text(path), path, "--out")
        advice = "Choose another --out, or replace it with --fresh."
        if ("devices" in document) != self._inside:
            what = "the links between hosts" if self._inside else "the devices of one host"
            raise InputError(f"{path} holds {what}. {advice}")
        with saved.checked(path):
            known = saved.names(document.get("hosts", document["ring"]))
        if set(known) != set(self._hosts):
            raise InputError(
                f"{path} is for other hosts. {difference(known, self._hosts)} {advice}"
            )
        return document

    @staticmethod
    def _write(path: Path, content: Document) -> Document:
        now = datetime.now().astimezone().isoformat(timespec="seconds")
        document = {"format": saved.FORMAT, "measured": now, **content}
        fields = (f" {json.dumps(key)}: {_in_lines(value)}" for key, value in document.items())
        write_text(path, "{\n" + ",\n".join(fields) + "\n}\n")
        return document


def _in_lines(value: Any) -> str:
    """A line for each measurement, so that the file can be read and searched."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n ]"
    return json.dumps(value)


def _has_content(path: Path) -> bool:
    return path.exists() and (not path.is_file() or path.stat().st_size > 0)


def _text(path: Path) -> str:
    if not path.is_file():
        raise InputError(f"{path} is not a regular file. Choose another --out.")
    return read_text(path, "saved measurement", limit=512 << 20)
