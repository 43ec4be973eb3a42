"""Feeding the first node of a chain through its connection to the controller."""

from __future__ import annotations

import asyncio
import time

from muster.agent.transfer.relay import link
from muster.agent.transfer.relay.packets import Packet
from muster.core import debug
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
        self._calls: dict[asyncio.Task[None], int] = {}  # and how many packets each carries
        self._closed = False

    async def send(self, packets: list[Packet]) -> None:
        """Several share a call where the link is fast, since each call costs the node a thread."""
        while packets and not self._closed:
            some = packets[: max(1, self._window // 3)]
            if sum(self._calls.values()) + len(some) > self._window:
                await asyncio.wait(self._calls, return_when=asyncio.FIRST_COMPLETED)
                self._calls = {call: n for call, n in self._calls.items() if not call.done()}
                continue
            self._calls[asyncio.create_task(self._call(self._sent, some))] = len(some)
            self._sent += 1
            packets = packets[len(some) :]

    def close(self) -> None:
        self._closed = True
        for call in self._calls:
            call.cancel()

    async def _call(self, number: int, packets: list[Packet]) -> None:
        began = time.monotonic()
        with debug.suppress(HostError):  # which the round learns by watching the node
            await self._node.call(link.feed, data=b"".join(packets), key=self._key, number=number)
        step = len(packets) if time.monotonic() - began < _PROMPT else -len(packets)
        self._window = max(1, min(self._most, self._window + step))
