"""Finding a rank's program among its processes, also when a container numbers them differently."""

from typing import Dict, List, Optional

from muster.agent.runtime import native, processes

_SHELLS = ("sh", "bash", "dash", "ash", "zsh", "ksh", "tcsh", "csh")


def receivers(top: int, number: int) -> List[int]:
    """Who should get a signal that is meant for the program of the rank whose process is `top`.

    A signal to all would kill the shell around the program, and the `tee` after it. So it goes to
    the outermost programs that handle it; else to shells with a trap; else to the outermost
    programs, on which it has its default effect.
    """
    tree = {pid: _status(pid) for pid in {top} | processes.descendants([top])}
    shells = {pid for pid, status in tree.items() if status.get("Name") in _SHELLS}
    handling = {pid for pid in tree if int(tree[pid].get("SigCgt", "0"), 16) >> (number - 1) & 1}
    chosen = (handling - shells) or handling or (set(tree) - shells) or {top}

    def covered(pid: int) -> bool:
        parent = int(tree[pid].get("PPid", "0"))
        return parent in tree and (parent in chosen or covered(parent))

    return sorted(pid for pid in chosen if not covered(pid))


def on_host(inner: int, started: str) -> Optional[int]:
    """This node's pid for the process that started at that tick and knows itself as `inner`."""
    same = processes.entry(inner)
    if same and same.started == started:
        return inner
    born = (pid for pid, found in processes.table().items() if found.started == started)
    return next((pid for pid in born if in_container(pid) == inner), None)


def in_container(pid: int) -> int:
    """The pid by which the process knows itself."""
    return int(_status(pid).get("NSpid", str(pid)).split()[-1])


def _status(pid: int) -> Dict[str, str]:
    lines = (line.partition(":") for line in native.read(f"/proc/{pid}/status").splitlines())
    return {name: value.strip() for name, _, value in lines}
