"""How long this agent may go on without word from the controller.

The lease counts from our last message that the controller has seen. So the controller knows when
it ends, also if only one direction is cut or a renewal comes late.
"""

import os
import struct
import time
from typing import Optional

from . import processes

_STAMP = struct.Struct("d")

_since = time.monotonic()
_seconds: Optional[float] = None
# Another agent of this user's can write stamps here, through /proc. Nothing listens on a network.
stamps, door = os.pipe()


def grant(seconds: float) -> None:
    global _seconds
    _seconds = seconds


def renew(stamp: Optional[float]) -> None:
    global _since
    _since = max(_since, stamp or time.monotonic())


def is_over() -> bool:
    return _seconds is not None and time.monotonic() - _since > _seconds


def take_stamps() -> None:
    for (stamp,) in _STAMP.iter_unpack(os.read(stamps, 64 * _STAMP.size)):
        renew(stamp)


def pass_on(pid: int, started: str, door: int) -> bool:
    """Renew another agent's lease as far as our own. False if that agent is not here."""
    if not processes.is_running(pid, started):
        return False
    descriptor = os.open(f"/proc/{pid}/fd/{door}", os.O_WRONLY | os.O_NONBLOCK)
    try:
        os.write(descriptor, _STAMP.pack(_since))
    finally:
        os.close(descriptor)
    return True
