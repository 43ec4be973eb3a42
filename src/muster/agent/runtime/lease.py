"""How long this agent may go on without word from the controller.

The lease counts from our last message that the controller has seen. So the controller knows when
it ends, also if only one direction is cut or a renewal comes late.
"""

import time
from typing import Optional

since = time.monotonic()
_seconds: Optional[float] = None


def grant(seconds: float) -> None:
    global _seconds
    _seconds = seconds


def renew(stamp: Optional[float]) -> None:
    global since
    since = max(since, stamp or time.monotonic())


def is_over() -> bool:
    return _seconds is not None and time.monotonic() - since > _seconds
