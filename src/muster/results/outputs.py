"""Files that the user names on the command line for us to write."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from muster.core.errors import InputError
from muster.core.files import replacing


def check_output(path: Path | None, inputs: Sequence[Path | None] = ()) -> None:
    """Refuse, before the work begins, a path that could not be written at its end."""
    if path is None:
        return
    if any(other and os.path.realpath(other) == os.path.realpath(path) for other in inputs):
        raise InputError(f"{path} is named twice, and would be lost. Choose another file to write.")
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file to write.")
    nearest = next(p for p in (path, *path.absolute().parents) if os.path.exists(p))
    if nearest != path and not nearest.is_dir():
        raise InputError(f"cannot write {path}, as {nearest} is not a folder.")
    if not os.access(nearest, os.W_OK):
        raise InputError(f"cannot write {path}: no permission for {nearest}.")


def write_output(path: Path, content: str | bytes) -> None:
    """A plain file is replaced whole. A link, a pipe or /dev/stdout is written through."""
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink() or (path.exists() and not path.is_file()):
            path.write_bytes(data)
        else:
            with replacing(path, binary=True) as file:
                file.write(data)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}.") from None
