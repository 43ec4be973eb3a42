"""Feeding the first node of a chain through its connection to the controller."""

from __future__ import annotations

import asyncio
import contextlib
import time

from muster.core.errors import HostError
from muster.fleet.node import Node

_PROMPT = 1.0


class Feeder:
    """It keeps about a second of packets under way: enough to fill a long link, and too few to
    keep the controller's other calls waiting on a slow one."""

    def __init__(self, node: Node, place: int, key: str, most: int) -> None:
        self.place = place
        self._node, self._key, self._most = node, key, most
        self._window, self._sent = 2, 0
        self._calls: set[asyncio.Task[None]] = set()
        self._closed = False

    async def send(self, packet: bytes) -> None:
        while len(self._calls) >= self._window:
            await asyncio.wait(self._calls, return_when=asyncio.FIRST_COMPLETED)
            self._calls = {call for call in self._calls if not call.done()}
        if not self._closed:
            self._calls.add(asyncio.create_task(self._call(self._sent, packet)))
            self._sent += 1

    def close(self) -> None:
        self._closed = True
        for call in self._calls:
            call.cancel()

    async def _call(self, number: int, packet: bytes) -> None:
        began = time.monotonic()
        with contextlib.suppress(HostError):  # which the round learns by watching the node
            await self._node.call("relay.feed", packet, key=self._key, number=number)
        step = 1 if time.monotonic() - began < _PROMPT else -1
        self._window = max(1, min(self._most, self._window + step))
