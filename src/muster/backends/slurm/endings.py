"""How a job ended, or is ending, in Slurm's own words."""

from __future__ import annotations

import re
from collections.abc import Mapping

from muster.backends.scheduler import ENDED, REQUEUED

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
_CAUSES = {*ENDED, REQUEUED} - {"COMPLETED", "FAILED", "CANCELLED", "REVOKED"}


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


def state_with_steps(state: str, steps: Mapping[str, str]) -> str:
    """A job whose step was killed has only FAILED, and the step's own state says why. An earlier
    step may have ended a run, and not the job, so just the last one and the script's count."""
    last = max(filter(str.isdigit, steps), key=int, default="")
    causes = (steps[name] for name in ("batch", last) if steps.get(name) in _CAUSES)
    return next(causes, state) if state == "FAILED" else state


def state_in_details(details: Mapping[str, str]) -> str | None:
    """For a job whose processes still run; None if it is not ending. COMPLETING hides the state."""
    state = details.get("JobState", "RUNNING")
    if details.get("PreemptTime", "None") != "None":  # also during a grace time
        return "PREEMPTED"
    if state in ("RUNNING", "SUSPENDED", "CONFIGURING", "SIGNALING", "RESIZING", "STOPPED"):
        return None
    if state in _CAUSES:
        return state
    return _REASONS.get(details.get("Reason", ""), "CANCELLED")
