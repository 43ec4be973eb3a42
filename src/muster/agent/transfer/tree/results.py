"""What a sync never deletes: results folders, run folders and the storage that holds them.

They are known by their own marks too, since the command may not have the cluster's file.
"""

import os
import re
from typing import Iterator, List, Optional

from muster.agent.runtime import native

_RESULTS_MARK = b".muster-lock"
_OWN = b".muster"  # at the top of a storage
_RUN_FOLDER = re.compile(rb"[0-9a-f]{12}-[0-9a-f]{6}")
_SENT_CODE = b"code.files"  # beside the copy that a controller on this host works in


def find(dest: str, doomed: List[str], storage: Optional[str]) -> List[str]:
    """The paths in `doomed`, or below them, that must stay. Folders end with a slash."""
    root = os.path.realpath(native.path(dest))
    if _is_in_results(root):
        return doomed
    named = native.path(storage).rstrip(b"/") if storage else root
    way = {_entry(folder) for folder in _upwards(named)} - set(_upwards(root))
    real = os.path.realpath(named)

    def stays(path: bytes) -> bool:
        if path == real or (path in way and os.path.islink(path)):
            return True
        marks = (os.path.join(path, mark) for mark in (_OWN, _SENT_CODE))
        return (
            os.path.basename(path) == _OWN or _is_results(path) or any(map(os.path.exists, marks))
        )

    def search(path: bytes) -> Iterator[bytes]:
        if stays(path):
            yield path
        elif not os.path.islink(path):
            for name in _folders_in(path):
                yield from search(os.path.join(path, name))

    found = []
    for extra in doomed:
        path = os.path.join(root, native.fsencode(extra.rstrip("/")))
        above = [up for up in _upwards(os.path.dirname(path)) if len(up) > len(root)]
        if any(_is_results(up) or os.path.basename(up) == _OWN for up in above):
            found.append(extra)
        elif os.path.isdir(path):
            for kept in search(path):
                slash = "" if os.path.islink(kept) else "/"
                found.append(native.fsdecode(os.path.relpath(kept, root)) + slash)
    return found


def _is_results(path: bytes) -> bool:
    is_run = _RUN_FOLDER.fullmatch(os.path.basename(path))
    return bool(is_run) or os.path.exists(os.path.join(path, _RESULTS_MARK))


def _is_in_results(path: bytes) -> bool:
    """Muster's own copies of the code, below `.muster`, are no results."""
    for folder in _upwards(path):
        if os.path.basename(folder) == _OWN:
            return folder == path
        if _is_results(folder):
            return True
    return False


def _upwards(path: bytes) -> Iterator[bytes]:
    while path != os.path.dirname(path):
        yield path
        path = os.path.dirname(path)


def _entry(path: bytes) -> bytes:
    """The real path of a folder's entry, which may itself be a link."""
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


def _folders_in(path: bytes) -> List[bytes]:
    try:
        entries = list(os.scandir(path))
    except PermissionError:  # no job of this user's can keep its files there
        return []
    return [entry.name for entry in entries if os.path.isdir(entry.path)]
