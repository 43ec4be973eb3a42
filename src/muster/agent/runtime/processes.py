"""Finding processes by descent, and ending them. Nothing is ever found by its name."""

import contextlib
import functools
import os
import signal
import sys
import threading
import time
from typing import Any, Callable, Dict, Iterable, List, NamedTuple, Optional, Set

from muster.agent.runtime import native

_PR_SET_CHILD_SUBREAPER = 36
# Releasing an accelerator's memory can keep a killed process for some seconds.
_KILL_PATIENCE = 20.0
# Set while Slurm gives the processes time to end, and will kill them itself (see `termination`).
reprieve = threading.Event()


class Entry(NamedTuple):
    parent: int
    started: str  # with the pid, this names one process for as long as the node is up
    alive: bool


def adopt_orphans() -> None:
    """Become the parent of any descendant that loses its own, as one that calls setsid does."""
    if sys.platform == "linux":
        _prctl()(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


@functools.lru_cache(None)
def _prctl() -> Any:
    """Looked up once, since a keeper needs it just after a fork, where loading is not safe."""
    import ctypes

    return ctypes.CDLL(None).prctl


def entry(pid: int) -> Optional[Entry]:
    fields = native.read(f"/proc/{pid}/stat").rpartition(")")[2].split()
    if len(fields) < 20:
        return None
    # A process whose first thread has gone shows as a zombie while the others still run.
    return Entry(int(fields[1]), fields[19], fields[0] not in "ZX" or int(fields[17]) > 1)


def is_running(pid: int, started: str) -> bool:
    found = entry(pid)
    return found is not None and found.alive and found.started == started


def table() -> Dict[int, Entry]:
    entries = {int(name): entry(int(name)) for name in os.listdir("/proc") if name.isdigit()}
    return {pid: found for pid, found in entries.items() if found}


def descendants(roots: Iterable[int], spare: Iterable[int] = ()) -> Set[int]:
    """The living processes below `roots`, less those in `spare` and below them."""
    entries = table()
    children: Dict[int, List[int]] = {}
    for pid, found in entries.items():
        children.setdefault(found.parent, []).append(pid)
    left_out, todo = set(spare), list(roots)
    below: Set[int] = set()
    while todo:
        new = set(children.get(todo.pop(), ())) - left_out - below
        below |= new
        todo.extend(new)
    return {pid for pid in below if entries[pid].alive}


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def wait_gone(find: Callable[[], Set[int]], seconds: float, kill: bool = False) -> Set[int]:
    """Wait until `find` finds nothing, and return what it still finds after `seconds`."""
    deadline = time.monotonic() + seconds
    while True:
        # One look can miss a process that forks and exits while /proc is being read.
        pids = find() or find()
        if kill:
            send(pids, signal.SIGKILL)
        if not pids or time.monotonic() >= deadline:
            return pids
        time.sleep(0.025)


def end(find: Callable[[], Set[int]], grace: float) -> List[int]:
    """End what `find` finds, by force after `grace` seconds. Returns the pids that won't die."""
    pids = wait_gone(find, 0)
    if not pids:
        return []
    if not reprieve.is_set():
        send(pids, signal.SIGTERM)
    send(pids, signal.SIGCONT)
    while wait_gone(find, grace) and reprieve.is_set():
        time.sleep(0.025)
    return sorted(wait_gone(find, _KILL_PATIENCE, kill=True))


def identity() -> Dict[str, Any]:
    """The arguments with which `end_agent` finds this process."""
    found = entry(os.getpid())
    return {"pid": os.getpid(), "started": found and found.started}


def end_agent(pid: int, started: str) -> List[int]:
    """End another agent and all below it, if it is still there. Returns the pids that won't die."""

    def find() -> Set[int]:
        return {pid} if is_running(pid, started) else set()

    send(find(), signal.SIGHUP)  # in a Slurm step, SIGTERM would leave its ranks time to save
    send(find(), signal.SIGCONT)
    return sorted(wait_gone(find, _KILL_PATIENCE + 5))
