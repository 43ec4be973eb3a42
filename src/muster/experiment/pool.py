"""Choosing a run's hosts from a cluster, and passing over those that cannot serve."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence

from muster.core.cluster import Host
from muster.core.errors import HostError
from muster.core.manifest import Run
from muster.experiment.admission import Admission
from muster.fleet.fleet import Fleet, fan_out
from muster.fleet.node import Node
from muster.network.plan import NetworkPlanner

# A sweep should not wait for a dead host at every run, nor give up on one that has rebooted.
_RETRY_AFTER = 30.0


class Shortage(Exception):
    """Too few hosts can serve."""

    def __init__(self, errors: Sequence[HostError]) -> None:
        self.errors = errors


class Pool:
    def __init__(self, fleet: Fleet, note: Callable[[str], None]) -> None:
        self.fleet = fleet
        self._note = note
        self._told: set[str] = set()
        self._down: dict[str, tuple[float, HostError]] = {}
        self._admission = Admission(fleet.cluster, self._once)
        self.network = NetworkPlanner(fleet.cluster.network, self._once)
        self._recoveries: list[asyncio.Task[object]] = []

    async def accelerators(self, nodes: int) -> int | None:
        """The most that any of the first `nodes` usable hosts has; None if none can be reached."""
        found, _ = await self._gather(nodes, self._connect)
        return max((node.facts.accelerators for node in found), default=None)

    async def take(self, run: Run) -> list[Node]:
        """Connected nodes for `run`, in the cluster's order. Raises Shortage."""

        async def suitable(host: Host) -> Node:
            node = await self._connect(host)
            await self._admission.admit(node, run)
            return node

        nodes, errors = await self._gather(run.nodes, suitable)
        if len(nodes) < run.nodes:
            raise Shortage(errors)
        for error in errors:
            self._once(f"Passed over: {error}")
        self._admission.chosen(nodes, run)
        return nodes

    def lost(self, node: Node) -> None:
        """If only the agent died, a new one must clear what the old one left running."""
        if node.silent and node.lost:
            self.withhold(node.lost)
        else:
            self._recoveries.append(asyncio.ensure_future(fan_out([self._connect(node.host)])))

    def withhold(self, error: HostError) -> None:
        self._down[error.host] = time.monotonic(), error

    async def settle(self) -> None:
        """Wait until the lost nodes have been dealt with."""
        recoveries, self._recoveries = self._recoveries, []
        await asyncio.gather(*recoveries)

    async def _gather(
        self, wanted: int, attempt: Callable[[Host], Awaitable[Node]]
    ) -> tuple[list[Node], list[HostError]]:
        hosts = self.fleet.cluster.hosts
        waiting = sorted(hosts, key=lambda host: host.name in self._down)
        nodes: list[Node] = []
        errors: list[HostError] = []
        while waiting and (missing := wanted - len(nodes)):
            batch, waiting = waiting[:missing], waiting[missing:]
            for result in await fan_out(map(attempt, batch)):
                if isinstance(result, HostError):
                    errors.append(result)
                else:
                    nodes.append(result)
        order = {host.name: index for index, host in enumerate(hosts)}
        errors += [self._down[host.name][1] for host in waiting if host.name in self._down]
        return sorted(nodes, key=lambda node: order[node.name]), errors

    async def _connect(self, host: Host) -> Node:
        if host.name in self._down:
            since, error = self._down[host.name]
            if time.monotonic() - since < _RETRY_AFTER:
                raise error
            del self._down[host.name]
        try:
            return await self.fleet.connect(host)
        except HostError as error:
            self.withhold(error)
            raise

    def _once(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            self._note(message)
