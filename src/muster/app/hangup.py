"""The difference between Ctrl-C, which cancels a Slurm job, and a lost terminal, which must not."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

from muster.core.errors import MusterError


class Left(BaseException):
    """We stop following. It is no Exception, so that nothing is undone on its way up."""


class Hangup:
    """Once set, it takes effect at the next `sleep`, and so never in the middle of a step."""

    def __init__(self) -> None:
        self.wanted = False
        self.on_set: Callable[[], None] = lambda: None  # to end a wait that is not a `sleep`

    def set(self) -> None:
        self.wanted = True
        self.on_set()

    def sleep(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self.wanted:
            if (left := deadline - time.monotonic()) <= 0:
                return
            time.sleep(min(left, 0.1))
        raise Left


class LeftRunning(MusterError):
    exit_status = 130


@contextlib.contextmanager
def on_hangup() -> Iterator[Hangup]:
    """SIGHUP and SIGTERM, which a logout or a reboot sends, leave the jobs running."""
    hangup = Hangup()
    with handling(signal.SIGHUP, hangup.set), handling(signal.SIGTERM, hangup.set):
        try:
            yield hangup
        except Left:
            raise LeftRunning("the job goes on. The same command picks it up again.") from None


@contextlib.contextmanager
def handling(number: int, action: Callable[[], None]) -> Iterator[None]:
    """A signal that is ignored, as under nohup, stays so."""
    before = signal.getsignal(number)
    with contextlib.ExitStack() as stack:
        if before != signal.SIG_IGN and threading.current_thread() is threading.main_thread():
            signal.signal(number, lambda *_: action())
            stack.callback(signal.signal, number, before)
        yield
