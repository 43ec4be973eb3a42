"""Reading and writing the node's files."""

import contextlib
import glob
import os
from typing import Dict, List, Optional, Sequence, Tuple

from muster.agent.runtime import native, stale


def read(path: str, offset: int = 0, size: int = 1 << 20) -> bytes:
    with stale.open_fresh(native.path(path)) as file:
        file.seek(offset)
        return file.read(size)


def read_parts(parts: Sequence[Tuple[str, int, int]]) -> bytes:
    """What `read` gives for each, end to end. A part that comes out short is the last."""
    pieces = []
    for path, offset, size in parts:
        pieces.append(read(path, offset, size))
        if len(pieces[-1]) < size:
            break
    return b"".join(pieces)


def write(path: str, data: bytes, keep: bool = False) -> None:
    """Make the file appear whole. With `keep`, one that is there already stays."""
    target = native.path(path)
    if keep and os.path.exists(target):
        return
    os.makedirs(os.path.dirname(target), exist_ok=True)
    replace(target, data)


def replace(target: bytes, data: bytes, mode: Optional[int] = None) -> None:
    """With a `mode` it is a file that matters, as authorized_keys does, and is synced first."""
    # Nodes that share the folder may write the same file at once.
    scratch = target + native.fsencode(f".{os.urandom(6).hex()}.muster-tmp")
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        with open(os.open(scratch, flags, 0o666 if mode is None else 0o600), "wb") as file:
            file.write(data)
            if mode is not None:
                file.flush()
                os.fchmod(file.fileno(), mode)
                os.fsync(file.fileno())
        os.replace(scratch, target)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(scratch)
        raise


def can_enter(path: str) -> bool:
    target = native.path(path)
    return os.path.isdir(target) and os.access(target, os.X_OK)


def matching(folder: str, patterns: Sequence[str]) -> Dict[str, List[int]]:
    """The files that match, or lie in a folder that does: size, time and inode by relative path."""
    root = native.path(folder)
    found = {}
    for pattern in patterns:
        for match in glob.glob(glob.escape(root) + b"/" + native.fsencode(pattern), recursive=True):
            below = [os.path.join(at, name) for at, _, names in os.walk(match) for name in names]
            for name in filter(os.path.isfile, [match, *below]):
                status = stale.fresh_stat(name)
                identity = [status.st_size, status.st_mtime_ns, status.st_ino]
                found[native.fsdecode(os.path.relpath(name, root))] = identity
    return found


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(native.path(path))
