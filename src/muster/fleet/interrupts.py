"""Running a command's work so that Ctrl-C winds it down in order."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, cast

T = TypeVar("T")


class LoopThread:
    """An event loop in a thread of its own, for one piece of work after another.

    So an interrupt cannot land in the middle of a write, and a caller that has a loop running
    already, as a notebook has, needs nothing special.
    """

    def __enter__(self) -> LoopThread:
        self._loop = asyncio.new_event_loop()
        self._task: asyncio.Task[Any] | None = None
        self._closing = self._loop.create_future()
        self._closed = threading.Event()
        threading.Thread(target=self._drive, name="muster-controller", daemon=True).start()
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._soon(lambda: self._closing.set_result(None))
        if self._wait(self._closed) and kind is None:
            raise KeyboardInterrupt

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Each KeyboardInterrupt cancels `work`, and is raised again once `work` has ended."""
        done = threading.Event()

        def begin() -> None:
            self._task = self._loop.create_task(work)
            self._task.add_done_callback(lambda _: done.set())

        self._loop.call_soon_threadsafe(begin)
        interrupted = self._wait(done)
        task = cast("asyncio.Task[T]", self._task)
        if not task.cancelled():
            task.result()
        if interrupted:
            raise KeyboardInterrupt
        return task.result()

    def cancel(self) -> None:
        """The work in progress, from any thread."""
        self._soon(lambda: self._task and self._task.cancel())

    def _soon(self, action: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has just closed
            self._loop.call_soon_threadsafe(action)

    def _wait(self, event: threading.Event) -> bool:
        """Returns whether the wait was interrupted."""
        interrupted = False
        while not (event.is_set() or self._closed.is_set()):
            try:
                # With a timeout, because a signal that another thread takes does not wake this one.
                event.wait(0.2)
            except KeyboardInterrupt:
                interrupted = True
                self.cancel()
        return interrupted

    def _drive(self) -> None:
        loop = self._loop
        try:
            loop.run_until_complete(self._closing)
            if rest := asyncio.all_tasks(loop):
                for other in rest:
                    other.cancel()
                loop.run_until_complete(asyncio.wait(rest))
            loop.run_until_complete(loop.shutdown_default_executor())
        finally:
            loop.close()
            self._closed.set()


def run_interruptibly(work: Coroutine[Any, Any, T]) -> T:
    with LoopThread() as loop:
        return loop.run(work)
