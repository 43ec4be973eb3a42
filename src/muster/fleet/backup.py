"""A new connection to an agent whose own was reset, or has gone silent.

Silence counts too, because TCP doubles its pauses during a break: a connection may stay mute for as
long again after the network is back, while a new login has no such memory.
"""

from __future__ import annotations

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable

from muster.agent.runtime import processes, takeover
from muster.core import debug
from muster.core.errors import HostError
from muster.fleet.node import Node

Reopen = Callable[[float], Awaitable[Node]]  # a second agent within that many seconds, or HostError

_FIRST_PAUSE = 0.25


class BackupConnection:
    def __init__(self, node: Node, reopen: Reopen, note: Callable[[str], None]) -> None:
        self._node, self._reopen, self._note = node, reopen, note
        self._numbers = itertools.count(1)

    async def establish(self) -> None:
        """Returns when the node is connected again, or is to be given up."""
        node, lease, pause = self._node, self._node.lease, _FIRST_PAUSE
        last_try = time.monotonic() - node.lag + lease.last_try
        while node.cut_off:
            left = last_try - time.monotonic()
            timeout = min(left, lease.grace) if left > 0 else lease.grace
            try:
                if await self._hand_over(await asyncio.wait_for(self._reopen(timeout), timeout)):
                    return
            except HostError as error:
                debug.trace(error)
                if error.cause != "host-lost":
                    return  # servers penalise those who repeat a refused login
            except asyncio.TimeoutError as error:
                debug.trace(error)
            if left <= 0:
                return
            await asyncio.sleep(min(pause, last_try - time.monotonic()))
            pause = min(2 * pause, lease.timeout / 8)

    async def _hand_over(self, second: Node) -> bool:
        """False if the agent is there but does not answer, and may have more time."""
        node, grace = self._node, self._node.lease.grace
        try:
            if not node.cut_off:
                return True
            node.note_renewal()  # first, for it may arrive although its answer does not
            number = next(self._numbers)
            call = second.call(
                takeover.attach,
                **node.agent,
                door=node.greeting.door,
                number=number,
                timeout=grace / 2,
            )
            if await asyncio.wait_for(call, grace):
                await node.move_to(second)
                self._note(f"{node.name}: the connection broke, and a new one has taken over.")
                return True
            if not await asyncio.wait_for(second.call(processes.is_running, **node.agent), grace):
                return True
            if node.silence < node.lease.timeout:
                return False
            second.hold(node.lease.timeout)
            node.fenced = not await second.call(processes.end_agent, **node.agent)
            return True
        finally:
            if node.link is not second.link:
                await second.close(0)
