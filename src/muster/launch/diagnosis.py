"""Which rank failed first, and why. No clock of any node is trusted."""

from __future__ import annotations

import re
import signal
from collections.abc import Iterable

from muster.core.environment import redact
from muster.core.errors import HostError
from muster.core.record import Failure
from muster.core.text import screen_lines
from muster.launch.outcome import Exit, Outcome
from muster.launch.prelude import FAILED

_LAST_LINES = 15
_TRACEBACK = "Traceback (most recent call last)"
# What a healthy rank prints when a peer has gone.
_ECHO = re.compile(
    r"Connection (reset|closed) by|Connection was likely closed|Broken pipe|ncclRemoteError"
    r"|remote process exited|Watchdog caught collective|DistNetworkError|connectFullMesh failed"
    r"|gloo/transport/\S+\] (Read|Write) error|Timed out waiting \d+ms"
)
# The first pattern that matches a rank's last words gives the cause and the advice.
_SIGNATURES = (
    (re.escape(FAILED), "environment", "Correct that line; its own error is just above."),
    (
        r"(CUDA|HIP) out of memory|CUDA error: out of memory|torch\.(cuda\.)?OutOfMemoryError",
        "gpu-out-of-memory",
        "Lower the batch size or the sequence length, or split the model further.",
    ),
    (r"No space left on device|Disk quota exceeded", "disk-full", "Free some space on that host."),
    (r"\bMemoryError\b|can't allocate memory", "out-of-memory", "Use less memory, or fewer ranks."),
    (
        r"ModuleNotFoundError|No module named|: command not found|can't open file",
        "environment",
        "Check that the host has it. Activate your venv before `muster run`, or set `venv`.",
    ),
)


def is_echo(exit: Exit) -> bool:
    """Whether the rank only failed because another had."""
    return exit.signal is not signal.SIGKILL and bool(_ECHO.search(_last_error(exit)))


def diagnose(outcome: Outcome, secrets: Iterable[str] = ()) -> Failure | None:
    own = [exit for exit in outcome.failures if not is_echo(exit)]
    if own:
        return _rank_failure(own[0], secrets)
    if outcome.host_errors:
        return host_failure(outcome.host_errors[0])
    if not outcome.failures:
        return None
    # A rank that raised can be slower to exit than the peers that it brought down.
    slow = [e for e in outcome.exits if e.asked and _TRACEBACK in _last_error(e) and not is_echo(e)]
    return _rank_failure((slow or outcome.failures)[0], secrets)


def host_failure(error: HostError) -> Failure:
    return Failure(error.cause, f"{error.host} {error.problem}.", error.advice, host=error.host)


def _last_error(exit: Exit) -> str:
    """The last traceback, or else the last lines: an error that it survived earlier is no cause."""
    text = exit.tail.decode("utf-8", "replace")
    lines = "\n".join(text.splitlines()[-_LAST_LINES:])
    start = text.rfind(_TRACEBACK)
    return text[start:] if start >= 0 and text.count("\n", start) < 150 else lines


def _rank_failure(exit: Exit, secrets: Iterable[str]) -> Failure:
    text = _last_error(exit)
    known = next(
        ((c, advice) for pattern, c, advice in _SIGNATURES if re.search(pattern, text)), None
    )
    if exit.asked:
        how = "it raised an exception"
    elif exit.signal:
        how = f"it was killed by {exit.signal.name}"
    else:
        how = f"it exited with status {exit.status}"
    if exit.signal is signal.SIGKILL and not exit.asked:
        cause, advice = "killed", "If nobody killed it, look for the out-of-memory killer in dmesg."
    elif known:
        cause, advice = known
    elif is_echo(exit):
        cause, advice = (
            "network",
            "It lost a peer that reported nothing. Read the other ranks' logs.",
        )
    elif _TRACEBACK in text:
        cause, advice = "exception", "Fix the error, and run the same command again."
    else:
        cause, advice = "killed" if exit.signal else "unknown", "Read its log."
    # Before the lines are cut, so that no part of a secret is left over.
    tail = redact(exit.tail.decode("utf-8", "replace"), secrets).rstrip()
    lines = screen_lines(tail.encode(), 400)[-_LAST_LINES:] if tail else []
    if step := re.search(re.escape(FAILED) + r" (.*)", text):
        how = f"its environment could not be built at {step[1]}"
    return Failure(
        cause=cause,
        message=f"{exit.host} rank {exit.rank} failed first: {how}.",
        advice=advice,
        host=exit.host,
        rank=exit.rank,
        lines=tuple(lines),
    )
