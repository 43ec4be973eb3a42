"""A note on the node of what each agent started, so that a dead agent's remains can be cleared."""

import contextlib
import json
import os
import subprocess
import threading
from typing import Any, Callable, Dict, List, Optional, Set, Tuple

from muster.agent.runtime import native, processes

# Every process of a job inherits this, which finds it even when all its ancestors are gone.
OWNER_VARIABLE = "MUSTER_OWNER"
OWNER = os.urandom(12).hex()

_CLEANUP_PATIENCE = 8.0

_note: Dict[str, Any] = {}
_cleanups: Dict[str, str] = {}
_lock = threading.Lock()
# Called first when the agent ends. Each closes the input of a container, which stops it.
lifelines: Dict[str, Callable[[], None]] = {}


def open_note() -> None:
    """Called once, before the guardian forks."""
    _note.update(system=_system(), agents={}, started={}, keepers={})
    add("agents", os.getpid())


def owner_of(job: str) -> str:
    """It begins with the agent's own mark, so a search for that finds all its jobs."""
    return f"{OWNER}.{job}."


def add(kind: str, pid: int) -> str:
    """Note one of the `agents` or `keepers`, or what they `started`. Returns its start."""
    found = processes.entry(pid)
    if found:
        with _lock:
            _note[kind] = {key: at for key, at in _note[kind].items() if _same(key, at)}
            _note[kind][str(pid)] = found.started
            _save()
    return found.started if found else ""


def set_cleanup(job: str, script: Optional[str]) -> None:
    """While this is set, the job reaches beyond the agent's descendants, into a container or
    another Slurm step. Whoever clears up after this agent runs the shell text `script` too."""
    with _lock:
        _cleanups.pop(job, None)
        _cleanups.update({job: script} if script else {})
        _note["cleanup"] = "\n".join(_cleanups.values())
        _save()


def set_waiting(run_dirs: List[str]) -> None:
    """Note the runs that go on here while this agent waits for a new connection."""
    with _lock:
        _note["waiting"] = run_dirs
        _save()


def end_waiting(run_dir: str) -> None:
    """A run is starting here, so an agent that still has it waits for a controller that has died.
    Two attempts must never write one checkpoint."""
    for _, note in _notes():
        for pid, started in note["agents"].items() if run_dir in note.get("waiting", ()) else ():
            if processes.end_agent(int(pid), started):
                raise OSError(f"an earlier attempt of this run cannot be ended (pid {pid})")


def let_go() -> None:
    """What runs below this agent now, jobs aside, is to outlast it, as Podman's containers do."""
    entries = processes.table()
    below = processes.descendants([os.getpid()], map(int, _note["keepers"])).intersection(entries)
    with _lock:
        _note["spared"] = {str(pid): entries[pid].started for pid in below}
        _save()


def spared() -> List[int]:
    known = _note.get("spared") or _load(OWNER).get("spared", {})
    return [int(pid) for pid, started in known.items() if _same(pid, started)]


def settle() -> List[int]:
    """As the agent ends: clear what its job has left beyond its descendants."""
    note = _load(OWNER)  # from the file, since the guardian does not see the worker's changes
    return _clear(OWNER, note) if note.get("cleanup") else []


def _save() -> None:
    folder = _folder()
    if not folder:
        return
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
    survivors: List[int] = []
    for owner, note in _notes():
        if any(_same(*a) for a in note["agents"].items()):
            continue
        left = _clear(owner, note)
        survivors += left
        if not left:
            close_note(owner)
    return survivors


def _notes() -> List[Tuple[str, Dict[str, Any]]]:
    """Those of this boot and namespace, with their owners."""
    folder = _folder()
    notes = [(owner, _load(owner)) for owner in (os.listdir(folder) if folder else ())]
    return [(owner, note) for owner, note in notes if note.get("system") == _system()]


def _load(owner: str) -> Dict[str, Any]:
    folder = _folder()
    try:
        return dict(json.loads(native.read(f"{folder}/{owner}"))) if folder else {}
    except ValueError:
        return {}


def _clear(owner: str, note: Dict[str, Any]) -> List[int]:
    left = end_owned(owner, note["started"], grace=0.5)
    if note.get("cleanup"):
        quiet = subprocess.DEVNULL
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(
                [b"/bin/sh", b"-c", native.fsencode(note["cleanup"])],
                stdin=quiet,
                stdout=quiet,
                stderr=quiet,
                cwd="/",
                timeout=_CLEANUP_PATIENCE,
            )
    return left


def end_owned(owner: str, known: Dict[str, str], grace: float) -> List[int]:
    """End the `known` processes and those with the owner's mark, wherever they are in the tree."""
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
        # Another user's are in a container, and it is for the engine to end those.
        return {pid for pid in pids if may_signal(pid)}

    return processes.end(find, grace)


def may_signal(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def _same(pid: str, started: str) -> bool:
    return processes.is_running(int(pid), started)


def _system() -> str:
    """A pid holds for one boot and one namespace, and /tmp may outlast or span those."""
    return native.read("/proc/sys/kernel/random/boot_id") + os.readlink("/proc/self/ns/pid")


def _folder() -> Optional[str]:
    """A folder that only this user can write to: its notes say what to kill."""
    return native.private_folder("agent")
