"""Where each rank of a job is, with no help from its code."""

import contextlib
import os
import re
import resource
import shutil
import signal
import threading
import time
from typing import Any, Callable, Dict, Iterable, List

from muster.agent.job import control as job
from muster.agent.runtime import commands, native, processes

Rank = Dict[str, Any]
_STUCK_LOOKS = 10


def look(tops: List[List[int]]) -> List[Rank]:
    """Each rank's main process and its state, and its stack where py-spy can read it. The job goes
    on. `tops` pairs each rank with its top process."""
    ranks = _find(tops)
    for _ in range(_STUCK_LOOKS):  # any read from a disk is in state D for a moment
        waiting = [rank for rank in ranks if rank["state"] == "D"]
        time.sleep(0.1 if waiting else 0)
        for rank in waiting:
            rank["state"] = _state(rank["pid"])
    _side_by_side(_spy, [rank for rank in ranks if rank["python"]])
    return ranks


def freeze(pids: List[int]) -> None:
    """Before any rank on any node is aborted, since one rank's death unblocks the others."""
    job.send(pids, signal.SIGSTOP)


def abort(logs: List[List[Any]]) -> List[str]:
    """Make each frozen process print its stacks as it dies; `logs` pairs its pid with its log.
    Processes that share a log take turns."""
    dumps = [""] * len(logs)

    def dump_all(path: str) -> None:
        for index, (pid, log) in enumerate(logs):
            if log == path:
                dumps[index] = _dump(pid, native.path(log))

    _side_by_side(dump_all, {path for _, path in logs})
    return dumps


def _side_by_side(work: Callable[[Any], None], items: Iterable[Any]) -> None:
    threads = [threading.Thread(target=work, args=(item,)) for item in items]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def _dump(pid: int, log: bytes) -> str:
    # A limit of 1 also keeps the core from a program that core_pattern names.
    for limit in (0, 1):
        with contextlib.suppress(OSError, ValueError):
            hard = resource.prlimit(pid, resource.RLIMIT_CORE)[1]
            resource.prlimit(pid, resource.RLIMIT_CORE, (limit, hard))
    try:
        with open(log, "rb") as file:
            file.seek(0, os.SEEK_END)
            job.send([pid], signal.SIGABRT)
            job.send([pid], signal.SIGCONT)
            processes.wait_gone(lambda: {pid} if _state(pid) not in "ZX" else set(), 3)
            said = b""
            for _ in range(20):  # the end of it may still be in a pipe
                time.sleep(0.05)
                more = file.read(1 << 18)
                if said and not more:
                    break
                said += more
            return said.decode("utf-8", "replace")
    except OSError:
        return ""


def _find(tops: List[List[int]]) -> List[Rank]:
    table = processes.table()
    owners = {pid: rank for rank, top in tops for pid in {top, *processes.descendants([top])}}
    # What Muster started may be a launcher, whose children are the real ranks.
    claimed = {pid: _variables(pid).get("RANK", "") for pid in owners}
    real = {pid: int(rank) for pid, rank in claimed.items() if rank.isdigit()}
    launchers = {owners[pid] for pid in real}
    numbers = dict(real)
    numbers.update({pid: rank for pid, rank in owners.items() if rank not in launchers})

    def depth(pid: int) -> int:
        return 1 + depth(table[pid].parent) if pid in owners and pid in table else 0

    ranks = []
    for number in sorted(set(numbers.values())):
        members = sorted((pid for pid in numbers if numbers[pid] == number), key=depth)
        pythons = [pid for pid in members if _is_python(pid)]
        main = pythons[0] if pythons else members[-1]
        halted = [pid for pid in [main, *members] if _state(pid) in ("T", "t")]
        ranks.append(
            {
                "rank": number,
                "log_of": owners[main],
                "pid": main,
                "python": bool(pythons),
                "program": native.read(f"/proc/{main}/comm"),
                "state": "T" if halted else _state(main),
                "kernel": native.read(f"/proc/{main}/wchan"),
            }
        )
    return ranks


def _spy(rank: Rank) -> None:
    path = _variables(rank["pid"]).get("PATH", "") + ":" + os.environ.get("PATH", "")
    program = shutil.which("py-spy", path=path)
    if not program:
        rank["problem"] = "py-spy is not installed"
        return
    ran = commands.run([program, "dump", "--nonblocking", "--json", "--pid", str(rank["pid"])], 10)
    if ran["status"] == 0:
        rank["spied"] = ran["out"]
    else:
        rank["problem"] = "py-spy failed: " + (ran["errors"].strip().split("\n")[0] or "timeout")


def _state(pid: int) -> str:
    return native.read(f"/proc/{pid}/stat").rpartition(")")[2].strip()[:1] or "X"


def _variables(pid: int) -> Dict[str, str]:
    pairs = (entry.partition("=") for entry in native.read(f"/proc/{pid}/environ").split("\0"))
    return {name: value for name, _, value in pairs}


def _is_python(pid: int) -> bool:
    """By its executable, since a program may rename itself, as torch's `pt_main_thread` does."""
    try:
        name = os.readlink(f"/proc/{pid}/exe")
    except OSError:
        name = native.read(f"/proc/{pid}/cmdline").partition("\0")[0]
    return bool(re.match(r"(platform-)?python", os.path.basename(name)))
