"""Muster's own copies of an experiment's code: who is using one, and what Muster put in it.

A hold is a file beside the copy. Its holder may be on another machine that shares the folder, so
it is kept fresh, and counts for as long as it is.
"""

import contextlib
import json
import os
import threading
from typing import Dict, Set, Tuple

from muster.agent.runtime import files, ledger, native, processes
from muster.agent.transfer.tree import diff as tree
from muster.agent.transfer.tree import paths as tree_paths

_FORMAT = 1
_REFRESH, _EXPIRY = 10.0, 180.0

_held: Dict[str, Tuple[bytes, threading.Event]] = {}


def take(dest: str, version: str) -> bool:
    """Hold the copy for this `version` of the code. False if it is held for another."""
    release(dest)
    pid = str(os.getpid())
    note = {"format": _FORMAT, "system": ledger._system(), "pid": pid}
    note["started"] = processes.identity()["started"]
    # Written before the others are read, so that of two at once, at least one sees the other.
    hold = f"{dest}.holds/{version}.{ledger.OWNER}"
    files.write(hold, json.dumps(note).encode())
    mine = native.path(hold)
    now, folder = os.stat(mine).st_mtime, os.path.dirname(mine)  # the file server's clock
    for name in os.listdir(folder):
        if name.startswith(version.encode()):
            continue
        path = os.path.join(folder, name)
        with contextlib.suppress(OSError, ValueError, KeyError), open(path, "rb") as file:
            other = json.loads(file.read().decode())
            if other["system"] == note["system"]:
                alive = ledger._same(other["pid"], other["started"])
            else:
                alive = now - os.fstat(file.fileno()).st_mtime < _EXPIRY
            if alive:
                os.unlink(mine)
                return False
            os.unlink(path)
    ended = threading.Event()
    _held[dest] = mine, ended
    threading.Thread(target=_refresh, args=(mine, ended), daemon=True).start()
    return True


def release(dest: str) -> None:
    if dest in _held:
        path, ended = _held.pop(dest)
        ended.set()
        with contextlib.suppress(OSError):
            os.unlink(path)


def _refresh(path: bytes, ended: threading.Event) -> None:
    while not ended.wait(_REFRESH):
        with contextlib.suppress(OSError):
            os.utime(path)


def prune(key: str) -> None:
    """Remove what an earlier sync put in the copy and this one lacks, lest a job import a module
    that is gone. What jobs wrote there stays."""
    copy = tree.copies[key]
    record = native.fsdecode(copy.root) + ".files"
    now: Set[bytes] = {os.path.join(at, name) for at in copy.names for name in copy.names[at]}
    now.update(copy.folders)
    try:
        before = set(map(native.fsencode, json.loads(native.read(record))["paths"]))
    except (ValueError, KeyError):
        before = set()
    for path in sorted(before - now, reverse=True):
        above, name = os.path.split(path)
        with contextlib.suppress(OSError), tree_paths.inside(copy.root, above) as folder:
            try:
                os.unlink(name, dir_fd=folder)
            except IsADirectoryError:
                with tree_paths.inside(copy.root, path) as below:
                    tree_paths.remove(below, b"__pycache__")
                os.rmdir(name, dir_fd=folder)
    if before != now:
        paths = sorted(map(native.fsdecode, now))
        files.write(record, json.dumps({"format": _FORMAT, "paths": paths}).encode())
