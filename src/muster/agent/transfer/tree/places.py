"""Who shares a folder, and which jobs run in it."""

import contextlib
import os
from typing import TYPE_CHECKING, Any, Dict, List, Optional, Tuple

from muster.agent.runtime import native

if TYPE_CHECKING:
    from typing import Literal

_MARK = b".muster-mark-"


def _nearest(path: str) -> Tuple[bytes, bytes]:
    """The nearest folder that exists, and the rest of the path."""
    given = native.path(path)
    whole = folder = os.path.realpath(given)
    if os.path.isfile(given):  # a link to a file is itself replaced, wherever it leads
        above, name = os.path.split(given)
        whole = folder = os.path.join(os.path.realpath(above), name)
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    return folder, os.path.relpath(whole, folder)


def describe(path: str) -> Dict[str, Any]:
    """Machines that share the path give the same `inode` and `rest`, and soon the same `changed`.
    Copies of one disk image do too, so only a mark is proof."""
    folder, rest = _nearest(path)
    found = os.stat(folder)
    return {
        "inode": found.st_ino,
        "changed": found.st_ctime_ns,
        "rest": native.fsdecode(rest),
        "vital": rest == b"." and _holds_home(folder),
    }


def choose(paths: List[str]) -> str:
    """The real path of the first that is there or can be made, or else of the last."""
    for path in paths:
        folder, rest = _nearest(path)
        if rest == b"." or os.access(folder, os.W_OK):
            break
    return native.fsdecode(os.path.normpath(os.path.join(folder, rest)))


def mark(path: str, token: str, there: bool) -> None:
    """Put a mark in the nearest folder, or take it away."""
    folder = _nearest(path)[0]
    name, before = os.path.join(folder, _MARK + token.encode()), os.stat(folder)
    if there:
        os.close(os.open(name, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    else:
        os.unlink(name)
    with contextlib.suppress(OSError):
        os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))


def sees(path: str, token: str) -> "Literal['own', 'writable', 'read-only', 'none']":
    """How this user has the marked folder: "own" if the same user made the mark, "writable" if
    another did, and "none" if the mark is not here."""
    folder = _nearest(path)[0]
    try:
        owner = os.lstat(os.path.join(folder, _MARK + token.encode())).st_uid
    except OSError:
        return "none"
    if not os.access(folder, os.W_OK):
        return "read-only"
    return "own" if owner == os.getuid() else "writable"


def job_in(path: str) -> Optional[Dict[str, Any]]:
    """A process of a Muster job whose working folder is in `path`, or holds it."""
    dest = os.path.realpath(native.path(path))
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            folder = os.readlink(native.fsencode(f"/proc/{pid}/cwd"))
            # A job that runs in the home folder does not make all of that its code.
            if _within(folder, dest) or (_within(dest, folder) and not _holds_home(folder)):
                variables: List[str] = native.read(f"/proc/{pid}/environ").split("\0")
                if any(variable.startswith("MUSTER_RUN_DIR=") for variable in variables):
                    return {"pid": int(pid), "folder": native.fsdecode(folder)}
    return None


def _holds_home(folder: bytes) -> bool:
    return _within(os.path.realpath(native.path("~")), folder)


def _within(path: bytes, folder: bytes) -> bool:
    return os.path.commonpath([path, folder]) == folder
