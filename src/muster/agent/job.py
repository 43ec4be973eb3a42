"""Runs this node's share of a job, one job at a time, and reports on it.

Events: `output` (a followed rank's lines), `sizes` (of the logs), `exit`, `log_error`, and at
the end `tail` (the last words of each rank that did not end well). Under a launcher there are
also `launcher` (it has ended) and `order` (see `shimmed`).
"""

import os
import signal as names
import threading
import time
from typing import TYPE_CHECKING, Any, Dict, List, Optional, Set

from . import children, ledger, native, outbox, signals, termination
from . import files as file_calls
from . import processes as system
from .rank import Rank, Started

if TYPE_CHECKING:
    from .shimmed import Session


class _Job:
    def __init__(self) -> None:
        self.ranks: List[Rank] = []
        self.session: Optional[Session] = None
        self.stopping = False
        self.over = threading.Event()
        self.threads: List[threading.Thread] = []

    def in_background(self, function: Any, *arguments: Any) -> None:
        self.threads.append(threading.Thread(target=function, args=arguments, daemon=True))
        self.threads[-1].start()

    def await_exit(self, rank: Started) -> None:
        rank.child.ended.wait()
        rank.status, asked = rank.child.status, self.stopping
        # Let its last words arrive, but a child that it left behind may hold the pipe open.
        rank.pump.join(0.02)
        self.send_exit(rank, asked)

    def shim_exited(self, rank: Rank, told: bool) -> None:
        self.send_exit(rank, self.stopping, told)

    def send_exit(self, rank: Rank, asked: bool, told: bool = False) -> None:
        # A rank that a dying agent ended has not finished, even if it caught the signal and left
        # with 0. The controller will see the connection close instead.
        if not children.agent_is_ending():
            fields = {"rank": rank.number, "status": rank.status, "asked": asked, "told": told}
            outbox.event("exit", rank.tail, **fields)

    def report(self) -> None:
        sizes_due = 0.0
        while not self.over.wait(0.1):
            if outbox.backed_up():
                continue
            self.send_output(everything=False)
            if time.monotonic() >= sizes_due:
                sizes_due = time.monotonic() + 1
                self.send_sizes()
        self.send_output(everything=True)
        self.send_sizes()
        for rank in self.ranks:
            if rank.status != 0:
                outbox.event("tail", rank.tail, rank=rank.number)

    def send_output(self, everything: bool) -> None:
        for rank in self.ranks:
            data, skipped = rank.take_output(everything)
            if data:
                outbox.event("output", data, rank=rank.number, skipped=skipped)

    def send_sizes(self) -> None:
        outbox.event("sizes", sizes=[[rank.number, rank.size] for rank in self.ranks])
        for rank in self.ranks:
            if rank.log_error:
                outbox.event("log_error", rank=rank.number, error=rank.log_error)

    def drain(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for rank in self.ranks:
            if rank.pid or rank.status is not None:
                rank.pump.join(max(0, deadline - time.monotonic()))


_lock = threading.Lock()
_job: Optional[_Job] = None


def start(
    processes: List[Dict[str, Any]],
    folders: List[str],
    files: Dict[str, str],
    follow: List[int],
    pipes: Optional[str] = None,
    cleanup: str = "",
) -> None:
    """Start `processes`, or with `pipes` get ready for a launcher to start them.
    Call `stop` afterwards, whether this succeeds or not."""
    global _job
    with _lock:
        if _job:
            raise RuntimeError("a job is already running under this agent")
        _job = job = _Job()
        if pipes:
            from . import shimmed

            job.session = shimmed.Session(pipes, cleanup, job.shim_exited)
        for folder in folders:
            os.makedirs(native.path(folder), exist_ok=True)
        for name, text in files.items():
            if job.session and os.path.dirname(name) == pipes:
                job.session.write(name, text)
            else:
                file_calls.write(name, native.raw(text))
        job.in_background(job.report)
        for spec in processes:
            if job.session:
                job.ranks.append(job.session.expect(spec, spec["rank"] in follow))
            else:
                job.ranks.append(Started(spec, spec["rank"] in follow))
                job.in_background(job.await_exit, job.ranks[-1])


def launch(process: Dict[str, Any]) -> None:
    """Start the launcher, once `start` has returned on every node."""
    with _lock:
        if _job and _job.session:
            _job.session.launch(process)


def order(command: str) -> None:
    """Pass on what mpirun asked to have run on this node."""
    with _lock:
        if _job and _job.session:
            _job.session.order(command)


def pids() -> List[List[int]]:
    """[rank, pid] for the top process of each rank that is running here."""
    job = _job
    return [[r.number, r.pid] for r in (job.ranks if job else ()) if r.pid and r.status is None]


def signal(number: int) -> None:
    """Signal each rank's program, and not the shells and launchers around it."""
    send([pid for _, top in pids() for pid in signals.receivers(top, number)], number)


def send(pids: List[int], number: int) -> None:
    """Signal these processes of the job, also those that a container runs as another user."""
    job = _job
    foreign = [str(signals.in_container(pid)) for pid in pids if _is_foreign(pid)]
    system.send(pids, number)
    if foreign and job and job.session:
        job.session.tell(f"kill -{int(number)} {' '.join(foreign)}")


def warn() -> None:
    """Ask the ranks to end. Stopping their launcher first would have it kill them at once."""
    job = _job
    if job:
        job.stopping = True
        tops = [top for _, top in pids()]
        everything = termination.not_yet_told([*tops, *system.descendants(tops)])
        send(everything, names.SIGTERM)
        send(everything, names.SIGCONT)


def stop(grace: float, linger: float = 0.0, hurry: bool = False) -> List[int]:
    """End the job and all that it left. Returns the pids that won't die.

    Processes get `linger` seconds to finish by themselves, and `grace` seconds after SIGTERM.
    Every event of the job is sent before the reply. Ranks to which Slurm gives time to save are
    waited for, or in a `hurry` left to it.
    """
    if hurry and system.reprieve.is_set():
        return []
    termination.wait()
    global _job
    with _lock:
        job, _job = _job, None
        if not job:
            return []
        job.stopping = True
        survivors = []
        if job.session:
            job.drain(max(linger, 0.2))
            survivors = job.session.stop(grace)
        else:
            system.wait_gone(_members, linger)
        survivors = survivors or system.end(_members, grace)
        # A slow disk may still be taking the end of a log. Only a pipe held by a process that is
        # not ours, or that won't die, stays open for longer.
        deadline = time.monotonic() + (1 if survivors else 30)
        launchers = [job.session.launcher] if job.session and job.session.launcher else []
        for rank in [*job.ranks, *launchers]:
            rank.pump.join(max(0, deadline - time.monotonic()))
        job.over.set()
        for thread in job.threads:
            thread.join(max(0.3, deadline - time.monotonic()))
        return survivors


def _members() -> Set[int]:
    return system.descendants([os.getpid()])


def _is_foreign(pid: int) -> bool:
    return not ledger.may_signal(pid) and system.entry(pid) is not None
