"""How a job ended, and what that means for the runs that it had not finished."""

from __future__ import annotations

import re
from collections.abc import Mapping

from muster.backends.slurm.script import NO_PYTHON
from muster.core.record import Failure, Status

REQUEUED = "REQUEUED"
# After these, `resubmit` goes on in a new job.
RESUMABLE = frozenset({"TIMEOUT", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL"})

# What slurmstepd writes to a job's log. It is there with or without accounting, and for good.
_NOTICES = {
    "OUT_OF_MEMORY": r"(?i:exceeded (job )?memory limit)|oom.kill event",
    "TIMEOUT": r"\*\*\* JOB .* DUE TO TIME LIMIT",
    "PREEMPTED": r"\*\*\* JOB .* DUE TO PREEMPTION",
    "NODE_FAIL": r"\*\*\* JOB .* DUE TO NODE FAILURE",
    REQUEUED: r"\*\*\* JOB .* DUE TO JOB REQUEUE",
    "CANCELLED": r"\*\*\* JOB .* CANCELLED AT",
}
_REASONS = {"TimeLimit": "TIMEOUT", "NodeDown": "NODE_FAIL", "OutOfMemory": "OUT_OF_MEMORY"}
_GO_ON = "The same command goes on from here; `resubmit` does that unattended."
_MEANINGS: dict[str, tuple[Status, str, str, str]] = {
    "TIMEOUT": ("timeout", "timeout", "reached its time limit", f"Raise `slurm.time`. {_GO_ON}"),
    "DEADLINE": ("timeout", "timeout", "could not finish before its deadline", "Allow more time."),
    "PREEMPTED": ("failed", "preempted", "was pre-empted", _GO_ON),
    REQUEUED: ("failed", "preempted", "was put back in the queue", ""),
    "NODE_FAIL": ("failed", "host-lost", "lost a node", _GO_ON),
    "BOOT_FAIL": ("failed", "host-lost", "had a node that did not boot", _GO_ON),
    "OUT_OF_MEMORY": (
        "failed",
        "out-of-memory",
        "used more memory than it was given",
        "Raise `slurm.memory`, or use less.",
    ),
}


def state_in_log(log: str) -> str | None:
    """A process that was killed for its memory may have ended a run, and not the job. So that
    counts only as the last word, or just before a plain cancellation, which is how Slurm acts."""
    found = [
        state
        for line in log.splitlines()
        if (state := next((s for s, pattern in _NOTICES.items() if re.search(pattern, line)), None))
    ]
    if found[-2:] == ["OUT_OF_MEMORY", "CANCELLED"] and "memory limit" in log:
        return "OUT_OF_MEMORY"
    return found[-1] if found else None


def state_in_details(details: Mapping[str, str]) -> str | None:
    """For a job whose processes still run; None if it is not ending. COMPLETING hides the state."""
    state = details.get("JobState", "RUNNING")
    if details.get("PreemptTime", "None") != "None":  # also during a grace time
        return "PREEMPTED"
    if state in ("RUNNING", "SUSPENDED", "CONFIGURING", "SIGNALING", "RESIZING", "STOPPED"):
        return None
    if state in _MEANINGS:
        return state
    return _REASONS.get(details.get("Reason", ""), "CANCELLED")


def meaning(
    job: str, state: str | None, log: str | None = "", host: str | None = None
) -> tuple[Status, Failure | None]:
    """`state` is None if Slurm has forgotten the job, and `log` if the job wrote none."""
    if state == "CANCELLED" or (state is None and log is None):
        return "cancelled", None
    if state in _MEANINGS:
        status, cause, what, advice = _MEANINGS[state]
        what += f", {host}" if host and state == "NODE_FAIL" else ""
        return status, Failure(cause, f"Slurm job {job} {what}.", advice, host)
    lines = tuple((log or "").splitlines()[-10:])
    if log is None:
        message = f"Slurm job {job} could not write its log in the results folder."
        advice = "The compute nodes must see that folder. Choose an --out on a shared file system."
        return "failed", Failure("environment", message, advice)
    if NO_PYTHON in log:
        message = f"Slurm job {job} found no Python 3.10 or newer on its first node."
        return "failed", Failure("environment", message, "Name one with `slurm.python`.")
    message = f"Slurm job {job} ended before the run did, and Slurm no longer says why."
    if state:
        message = f"Slurm job {job} ended as {state} before the run did."
    return "failed", Failure("unknown", message, "See the job's log.", lines=lines)
