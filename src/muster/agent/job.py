"""Runs this node's share of a job, one job at a time, and reports on it.

Events: `output` (a followed rank's lines), `sizes` (of the logs), `exit`, `log_error`, and at
the end `tail` (the last words of each rank that did not end well).
"""

import os
import threading
import time
from typing import Any, Dict, List, Optional, Set

from . import children, native, outbox
from . import files as file_calls
from . import processes as system
from .rank import Rank


class _Job:
    def __init__(self) -> None:
        self.ranks: List[Rank] = []
        self.stopping = False
        self.over = threading.Event()
        self.threads: List[threading.Thread] = []

    def in_background(self, function: Any, *arguments: Any) -> None:
        self.threads.append(threading.Thread(target=function, args=arguments, daemon=True))
        self.threads[-1].start()

    def await_exit(self, rank: Rank) -> None:
        rank.child.ended.wait()
        asked = self.stopping
        # Let its last words arrive, but a child that it left behind may hold the pipe open.
        rank.pump.join(0.02)
        # A rank that a dying agent ended has not finished, even if it caught the signal and left
        # with 0. The controller will see the connection close instead.
        if not children.agent_is_ending():
            outbox.event("exit", rank.tail, rank=rank.number, status=rank.child.status, asked=asked)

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
            if rank.child.status != 0:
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


_lock = threading.Lock()
_job: Optional[_Job] = None


def start(
    processes: List[Dict[str, Any]], folders: List[str], files: Dict[str, str], follow: List[int]
) -> None:
    """Start `processes`. Call `stop` afterwards, whether this succeeds or not."""
    global _job
    with _lock:
        if _job:
            raise RuntimeError("a job is already running under this agent")
        _job = job = _Job()
        for folder in folders:
            os.makedirs(native.path(folder), exist_ok=True)
        for name, text in files.items():
            file_calls.write(name, native.raw(text))
        job.in_background(job.report)
        for spec in processes:
            rank = Rank(spec, follow=spec["rank"] in follow)
            job.ranks.append(rank)
            job.in_background(job.await_exit, rank)


def stop(grace: float, linger: float = 0.0) -> List[int]:
    """End the job and all that it left. Returns the pids that won't die.

    Processes get `linger` seconds to finish by themselves, and `grace` seconds after SIGTERM.
    Every event of the job is sent before the reply.
    """
    global _job
    with _lock:
        job, _job = _job, None
        if not job:
            return []
        job.stopping = True
        system.wait_gone(_members, linger)
        survivors = system.end(_members, grace)
        # A slow disk may still be taking the end of a log. Only a pipe held by a process that is
        # not ours, or that won't die, stays open for longer.
        deadline = time.monotonic() + (1 if survivors else 30)
        for rank in job.ranks:
            rank.pump.join(max(0, deadline - time.monotonic()))
        job.over.set()
        for thread in job.threads:
            thread.join(max(0.3, deadline - time.monotonic()))
        return survivors


def _members() -> Set[int]:
    return system.descendants([os.getpid()])
