"""Riding out a break in the network, however little it falls short of `host_timeout`.

TCP doubles its pauses during a break, so a connection may stay mute for as long again after the
network is back. A new login has no such memory. A second agent that comes in by one renews the
first one's lease, until the old connection has caught up. No message is lost or sent twice.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable

from muster.agent import lease as agent_lease
from muster.agent import processes
from muster.core.errors import HostError
from muster.fleet.node import Node

Knock = Callable[[float], Awaitable[Node]]  # a second agent within that many seconds, or HostError

LONGEST_TCP_PAUSE = 120.0
_TIMER_SLACK = 1.25  # the kernel lets long timers run up to an eighth late


class Detour:
    def __init__(self, node: Node, knock: Knock) -> None:
        self._node, self._knock, self._lease = node, knock, node.lease
        self._renewed = 0.0  # from when the node's lease counts, by our clock

    async def take(self) -> None:
        """Returns when the node is to be given up. The node cancels it once it has caught up."""
        self._renewed = time.monotonic() - self._node.lag
        while side := await self._reach():
            try:
                with contextlib.suppress(HostError, asyncio.TimeoutError):  # another break
                    await self._carry(side)
                    return
            finally:
                await side.close(0)

    async def _reach(self) -> Node | None:
        lease = self._lease
        times = [self._renewed + age for age in lease.knocks]
        for due in times:
            if time.monotonic() > due + lease.interval:
                continue
            await asyncio.sleep(due - time.monotonic())
            patience = lease.grace if due == times[-1] else min(lease.grace, times[-1] - due)
            try:
                return await asyncio.wait_for(self._knock(patience), patience)
            except HostError as error:
                if error.cause != "host-lost":
                    break  # servers penalise those who repeat a refused login
            except asyncio.TimeoutError:
                pass
        return None

    async def _carry(self, side: Node) -> None:
        node, lease = self._node, self._lease
        side.hold(lease.timeout)
        pause = _TIMER_SLACK * min(node.lag, LONGEST_TCP_PAUSE)
        until = time.monotonic() + max(pause, lease.timeout - node.lag) + lease.grace
        while (now := time.monotonic()) < until:
            node.note_renewal()  # first, for it may arrive although its answer does not
            renewal = side.call(agent_lease.pass_on, door=node.greeting.door, **node.agent)
            if not await asyncio.wait_for(renewal, lease.grace):
                return
            self._renewed = now - lease.interval
            await asyncio.sleep(lease.interval)
        # The host is well, so the old connection is gone for good or its agent is stuck.
        if node.silence >= lease.timeout:
            node.fenced = not await side.call(processes.end_agent, **node.agent)
