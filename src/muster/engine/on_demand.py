"""A run's nodes, where they are made from its image and not chosen from a list of hosts."""

from __future__ import annotations

import asyncio
import dataclasses
import random
from collections.abc import Callable, Sequence

from muster import backends
from muster.agent.runtime import termination
from muster.backends.provider import NodeRequest, NoRoom
from muster.core.cluster import Host
from muster.core.errors import HostError
from muster.core.hostlist import fold
from muster.core.manifest import Manifest, Run
from muster.engine.admission import Unhealthy
from muster.engine.pool import Pool, Shortage
from muster.fleet.fleet import Fleet, guarded
from muster.fleet.node import Node
from muster.network.plan import NetworkPlanner

_TRIES = 3  # to get a set of nodes that are all well
# The sets that may wait for nodes at once, or a large sweep would flood a full cluster.
MOST_ASKING = 8


class OnDemandPool(Pool):
    """One set of nodes, for one run at a time. The next run keeps it if it asks for the same."""

    def __init__(
        self, fleet: Fleet, manifest: Manifest, note: Callable[[str], None], blamed: set[str]
    ) -> None:
        """`blamed` is the same for all of an experiment's pools."""
        # The provider does the waiting, and no two runs share its nodes.
        super().__init__(fleet, dataclasses.replace(manifest, wait=False, parallel=False), note)
        assert fleet.provider
        self._provider, self._name, self._blamed = fleet.provider, manifest.name, blamed
        self._wait = manifest.wait or bool(manifest.parallel)  # its own runs may fill the cluster
        self._admission.sees_accelerators = False  # the platform has counted them

    @property
    def is_taken(self) -> bool:
        return bool(self._reserved)

    async def accelerators(self, nodes: int) -> int | None:
        return backends.named(self.fleet.cluster.backend).accelerators(self.fleet.cluster)

    async def take(self, run: Run, before: Sequence[str] = ()) -> list[Node]:
        """Raises HostError too."""
        for _ in range(_TRIES - 1):
            try:
                return await self._take_once(run, before)
            except Shortage as shortage:
                errors = [e for e in shortage.errors if isinstance(e, Unhealthy) or _is_lost(e)]
                if not errors:
                    raise
            except HostError as error:
                if not (_is_lost(error) or error.cause == "preempted"):
                    raise
                errors = [error]
            for one in errors:
                self._once(f"Passed over: {one}")
            self._blamed.update(one.host for one in errors if one.cause != "preempted")
            await self.fleet.release()
        return await self._take_once(run, before)

    async def _take_once(self, run: Run, before: Sequence[str]) -> list[Node]:
        assert run.node_image
        while True:
            avoid = tuple(sorted(self._blamed))
            request = NodeRequest(run.node_image, run.all_nodes, self._name, avoid, wait=self._wait)
            try:
                if await self.fleet.provide(request):
                    self._down.clear()
                    self.network = NetworkPlanner(self.fleet.cluster.network, self._once)
                return await super().take(run, before)
            except NoRoom as error:
                if avoid:
                    self._note(f"{fold(avoid)} may be used again, since no other node is free.")
                    self._blamed.difference_update(avoid)
                elif self._wait:
                    # Of two sets that each had a part of the cluster, one gets it all meanwhile.
                    self._note(f"{error.host} {error.problem}. Asking again.")
                    await asyncio.sleep(random.uniform(5, 30))
                else:
                    raise

    async def has_spare(self, run: Run) -> bool:
        """Only asking for new nodes would tell."""
        return True

    def set_aside(self, name: str) -> None:
        if name not in self._blamed:
            self._blamed.add(name)
            self._note(f"{name} is set aside for the rest of the experiment.")

    async def end_earlier(self, hosts: Sequence[Host]) -> None:
        await self._provider.fence(hosts)

    async def taken_away(self, nodes: Sequence[Node]) -> HostError | None:
        async def of(node: Node) -> HostError | None:
            told = await guarded(node.call(termination.was_told))
            error = await self._provider.ending(node, suspect=bool(told))
            if node.fenced:
                self.fence.ended(node)
            if told is True and not error:
                return HostError(node.name, "was told to end its processes", "", "preempted")
            return error

        return next(filter(None, await asyncio.gather(*map(of, nodes))), None)

    async def release_if_idle(self) -> None:
        if not self.is_taken:
            await self.fleet.release()


def _is_lost(error: HostError) -> bool:
    return error.cause == "host-lost"
