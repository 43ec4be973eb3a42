"""A note on the node of what each agent started, so that a dead agent's remains can be cleared."""

import contextlib
import json
import os
import stat
from typing import Any, Dict, List, Optional, Set

from . import native, processes

# Every process of a job inherits this, which finds it even when all its ancestors are gone.
OWNER_VARIABLE = "MUSTER_OWNER"
OWNER = os.urandom(12).hex()

_note: Dict[str, Any] = {}


def open_note() -> None:
    """Called once, before the guardian forks."""
    _note.update(system=_system(), agents={}, started={})
    add("agents", os.getpid())


def add(kind: str, pid: int) -> None:
    """Note one of the `agents`, or a process that they `started`."""
    found, folder = processes.entry(pid), _folder()
    if not found or not folder:
        return
    _note[kind] = {key: at for key, at in _note[kind].items() if _same(key, at)}
    _note[kind][str(pid)] = found.started
    target = os.path.join(folder, OWNER)
    # A full /tmp costs only this last line of defence; it must not stop the job.
    with contextlib.suppress(OSError):
        with open(target + ".new", "w") as file:
            json.dump(_note, file)
        os.replace(target + ".new", target)


def close_note(owner: str = OWNER) -> None:
    folder = _folder()
    if folder:
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(folder, owner))


def clear_remains() -> List[int]:
    """End what dead agents left here. Returns the pids that won't die."""
    folder = _folder()
    survivors: List[int] = []
    for owner in os.listdir(folder) if folder else ():
        try:
            note = json.loads(native.read(f"{folder}/{owner}"))
        except ValueError:
            continue
        if note.get("system") != _system() or any(_same(*a) for a in note["agents"].items()):
            continue
        left = _end_owned(owner, note["started"])
        survivors += left
        if not left:
            close_note(owner)
    return survivors


def _end_owned(owner: str, known: Dict[str, str]) -> List[int]:
    mark = f"{OWNER_VARIABLE}={owner}"

    def find() -> Set[int]:
        entries = processes.table()
        pids = {
            pid
            for pid, found in entries.items()
            if found.alive
            and (
                known.get(str(pid)) == found.started or mark in native.read(f"/proc/{pid}/environ")
            )
        }
        pids |= processes.descendants(pids)
        # Remember them, for a child with a cleared environment is only known by its parent.
        known.update({str(pid): entries[pid].started for pid in pids if pid in entries})
        return pids

    return processes.end(find, grace=0.5)


def _same(pid: str, started: str) -> bool:
    found = processes.entry(int(pid))
    return found is not None and found.alive and found.started == started


def _system() -> str:
    """A pid holds for one boot and one namespace, and /tmp may outlast or span those."""
    return native.read("/proc/sys/kernel/random/boot_id") + os.readlink("/proc/self/ns/pid")


def _folder() -> Optional[str]:
    """A folder that only this user can write to: its notes say what to kill."""
    folder = f"/tmp/muster-agent-{os.getuid()}"
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        status = os.lstat(folder)
    except OSError:
        return None
    private = stat.S_ISDIR(status.st_mode) and not status.st_mode & 0o077
    return folder if private and status.st_uid == os.getuid() else None
