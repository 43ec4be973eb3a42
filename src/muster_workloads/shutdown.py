"""A way round a race between Gloo's workers and the end of the interpreter.

A worker lets go of a collective's tensors only after it has said that the collective is done, and
needs the GIL for that. If Python is exiting by then, the process aborts with its work finished.
`destroy_process_group` does not stop the workers of a group that torch's caches still hold, as they
do with a device mesh, and torch has no call that waits for them.
"""

from __future__ import annotations

import contextlib
import threading
import time
from pathlib import Path

_TIMEOUT = 3.0  # seconds; a thread that is busy for longer is not merely late


def wait_for_workers() -> None:
    """Return once all other threads sleep. Gloo's bear no name of their own in older releases."""
    until = time.monotonic() + _TIMEOUT
    quiet = 0
    # Twice in a row, since one worker may wake another while we look.
    while quiet < 2 and time.monotonic() < until:
        time.sleep(0.001)  # which also frees the GIL
        quiet = 0 if _another_runs() else quiet + 1


def _another_runs() -> bool:
    for thread in Path("/proc/self/task").glob("*"):
        if thread.name != str(threading.get_native_id()):
            with contextlib.suppress(OSError):  # it has ended
                if (thread / "stat").read_bytes().rpartition(b") ")[2][:1] in (b"R", b"D"):
                    return True
    return False
