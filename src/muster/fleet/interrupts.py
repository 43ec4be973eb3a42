"""Running a command's work so that Ctrl-C winds it down in order."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def run_interruptibly(work: Coroutine[Any, Any, T]) -> T:
    """Each KeyboardInterrupt cancels `work`, and is raised again once `work` has ended.

    The event loop has a thread of its own, so the interrupt cannot land in the middle of a write,
    and a caller that has a loop running already, as a notebook has, needs nothing special.
    """
    loop = asyncio.new_event_loop()
    task = loop.create_task(work)
    done = threading.Event()

    def drive() -> None:
        try:
            loop.run_until_complete(asyncio.wait([task]))
            if rest := asyncio.all_tasks(loop):
                for other in rest:
                    other.cancel()
                loop.run_until_complete(asyncio.wait(rest))
            loop.run_until_complete(loop.shutdown_default_executor())
        finally:
            loop.close()
            done.set()

    threading.Thread(target=drive, name="muster-controller", daemon=True).start()
    interrupted = False
    while not done.is_set():
        try:
            # With a timeout, because a signal that another thread takes does not wake this one.
            done.wait(0.2)
        except KeyboardInterrupt:
            interrupted = True
            with contextlib.suppress(RuntimeError):  # the loop has just closed
                loop.call_soon_threadsafe(task.cancel)
    if not task.cancelled():
        task.result()
    if interrupted:
        raise KeyboardInterrupt
    return task.result()
