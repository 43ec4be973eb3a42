"""An experiment's pools: one for each cluster, or for each run where nodes are made on demand."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable

from muster.core.manifest import Manifest, Run
from muster.engine.context import Context
from muster.engine.on_demand import MOST_ASKING, OnDemandPool
from muster.engine.pool import Pool
from muster.fleet.fleet import Fleet


class Pools(contextlib.AsyncExitStack):
    """Each is made when it is first needed, and all end with the `async with` block."""

    def __init__(self, note: Callable[[str], None]) -> None:
        super().__init__()
        self._note = note
        self._pools: dict[tuple[int, int], Pool] = {}  # by cluster and number
        self._blamed: set[str] = set()

    async def get(self, manifest: Manifest, index: int, number: int = 0) -> Pool:
        if (index, number) not in self._pools:
            fleet = await self.enter_async_context(self.new_fleet(manifest, index))
            self._pools[index, number] = (
                OnDemandPool(fleet, manifest, self._note, self._blamed)
                if fleet.provider
                else Pool(fleet, manifest, self._note)
            )
        return self._pools[index, number]

    def new_fleet(self, manifest: Manifest, index: int) -> Fleet:
        return Fleet(manifest.clusters[index], manifest.host_timeout, self._note, empty=True)

    async def reserve(self, manifest: Manifest, run: Run) -> Pool:
        """Waits for one that has room for `run`."""
        number = asking = 0
        while (pool := await self.get(manifest, run.cluster, number)).is_taken:
            number, asking = number + 1, asking + pool.is_asking
            if asking >= MOST_ASKING and (run.cluster, number) not in self._pools:
                number = asking = 0
                await asyncio.sleep(0.1)
        await pool.reserve(run)
        await self.release_idle()
        return pool

    async def release_idle(self) -> None:
        await asyncio.gather(*(pool.release_if_idle() for pool in self._pools.values()))

    async def require_shared_storage(self, context: Context, index: int) -> None:
        """For `spares`. Raises InputError."""
        pool = await self.get(context.manifest, index)
        nodes, errors = await pool.fleet.connect_all()
        barred = pool.fleet.cluster.quarantined
        nodes = [node for node in nodes if node.name not in barred]
        for error in (error for error in errors if error.host not in barred):
            pool.mark_down(error, for_good=True)  # nothing is proved of it
        await context.storage.require_shared(nodes, pool.fleet.cluster, context.manifest.source)
