"""Keeping one slow host from holding up the others."""

from __future__ import annotations

import asyncio
import concurrent.futures
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, TypeVar

from muster.core.durations import format_duration
from muster.core.errors import HostError
from muster.fleet.fleet import guarded
from muster.fleet.node import Node

T = TypeVar("T")

_GRACE = 3.0


class Stalled(HostError):
    def __init__(self, host: str, problem: str) -> None:
        super().__init__(host, problem, "Check the host, its disk and the network; then try again.")


async def within(node: Node, call: Awaitable[T], seconds: float) -> T:
    try:
        return await asyncio.wait_for(call, seconds)
    except asyncio.TimeoutError:
        raise Stalled(node.name, f"gave no answer for {format_duration(seconds)}") from None


async def ready_batches(calls: Iterable[Awaitable[T]]) -> AsyncIterator[list[T | HostError]]:
    """The results of `calls`, in their order: normally all at once, but stragglers come in a later
    wave, so that the work for the others can begin."""
    tasks = [asyncio.ensure_future(guarded(call)) for call in calls]
    began = time.monotonic()
    try:
        while tasks:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            waiting = [task for task in tasks if not task.done()]
            while waiting:
                grace = max(_GRACE, (time.monotonic() - began) / 4)
                arrived, rest = await asyncio.wait(waiting, timeout=grace)
                waiting = list(rest) if arrived else []
            ready = [task.result() for task in tasks if task.done()]
            tasks = [task for task in tasks if not task.done()]
            yield ready
    finally:
        await cancel(tasks)


class TaskGroup:
    """Work that goes on side by side. Leaving the `async with` block waits for all of it, and for
    what it has started in turn; an error or Ctrl-C cancels the rest."""

    def __init__(self) -> None:
        self._tasks: list[asyncio.Future[Any]] = []

    def start(self, work: Awaitable[Any]) -> None:
        self._tasks.append(asyncio.ensure_future(work))

    async def __aenter__(self) -> TaskGroup:
        return self

    async def __aexit__(self, kind: object, *_: object) -> None:
        try:
            for task in () if kind else self._tasks:  # the list grows meanwhile
                await task
        finally:
            await cancel(self._tasks)


def to_daemon_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """Like `asyncio.to_thread`, but Ctrl-C need not wait for a million files to be listed."""
    result: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(result)


async def cancel(tasks: Iterable[asyncio.Future[Any]]) -> None:
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
