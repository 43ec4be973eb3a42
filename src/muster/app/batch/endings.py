"""What the end of a job means for the runs that it had not finished."""

from __future__ import annotations

from muster.app.archive import NO_PYTHON
from muster.backends.scheduler import REQUEUED, Scheduler
from muster.core.record import Failure, Status

# After these, `resubmit` goes on in a new job.
RESUMABLE = frozenset({"TIMEOUT", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL"})

_GO_ON = "The same command goes on from here; `resubmit` does that unattended."
_MEANINGS: dict[str, tuple[Status, str, str, str]] = {
    "TIMEOUT": ("timeout", "timeout", "reached its time limit", _GO_ON),
    "DEADLINE": ("timeout", "timeout", "could not finish before its deadline", "Allow more time."),
    "PREEMPTED": ("failed", "preempted", "was pre-empted", _GO_ON),
    REQUEUED: ("failed", "preempted", "was put back in the queue", ""),
    "NODE_FAIL": ("failed", "host-lost", "lost a node", _GO_ON),
    "BOOT_FAIL": ("failed", "host-lost", "had a node that did not boot", _GO_ON),
    "OUT_OF_MEMORY": ("failed", "out-of-memory", "used more memory than it was given", ""),
}


def meaning(
    scheduler: Scheduler, job: str, state: str | None, log: str | None = "", host: str | None = None
) -> tuple[Status, Failure | None]:
    """`state` is None if the scheduler has forgotten the job, and `log` if the job wrote none."""
    name = f"{scheduler.title} job {job}"
    if state == "CANCELLED" or (state is None and log is None):
        return "cancelled", None
    if state in _MEANINGS:
        status, cause, what, advice = _MEANINGS[state]
        what += f", {host}" if host and state == "NODE_FAIL" else ""
        advice = f"{scheduler.advice.get(state, '')} {advice}".strip()
        return status, Failure(cause, f"{name} {what}.", advice, host)
    if log is None:
        message = f"{name} could not write its log in the results folder."
        advice = "The compute nodes must see that folder. Choose an --out on a shared file system."
        return "failed", Failure("environment", message, advice)
    if NO_PYTHON in log:
        message = f"{name} found no Python 3.10 or newer on its first node."
        return "failed", Failure("environment", message, f"Name one with `{scheduler.key}.python`.")
    message = f"{name} ended before the run did, and {scheduler.title} no longer says why."
    if state:
        message = f"{name} ended as {state} before the run did."
    lines = tuple(log.splitlines()[-10:])
    return "failed", Failure("unknown", message, "See the job's log.", lines=lines)
