"""Giving a fleet an image, batch by batch as its hosts answer, so that a slow one delays none."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from muster.core.cluster import Host
from muster.core.errors import HostError
from muster.fleet.fleet import Fleet, sort_out
from muster.fleet.tasks import ready_batches
from muster.transfer.images.archive import Archive
from muster.transfer.images.build import Build, build_image
from muster.transfer.images.engine import Engine, find_answering_engine, find_engine
from muster.transfer.images.spread import Outcomes, Placed, Spread, own_engine
from muster.transfer.relay.payload import TransferContext


class ImageDistribution:
    def __init__(self, fleet: Fleet, prelude: str, context: TransferContext) -> None:
        self.unfit: dict[str, HostError] = {}  # not reached, or without an engine
        self._fleet, self._prelude, self._context = fleet, prelude, context
        self._spread = Spread([], context)
        self._arrivals = {h: asyncio.ensure_future(self._arrive(h)) for h in fleet.cluster.hosts}
        self._batch: list[Engine] = []

    @property
    def outcomes(self) -> Outcomes:
        return {**self.unfit, **self._spread.outcomes}

    async def for_each_batch(self, work: Callable[[ImageDistribution], Awaitable[None]]) -> None:
        """`work` calls one of the methods below."""
        async for batch in ready_batches(self._arrivals.values()):
            self._batch, errors = sort_out(batch)
            self.unfit.update(errors)
            if self._batch:
                self._spread.add(self._batch)
                await work(self)

    async def pull(self, tag: str, once: bool, on: Host | None) -> None:
        if on:
            await self._spread.pull_on(tag, await self._engine_on(on))
        else:
            await self._spread.pull(tag, once)

    async def copy(self, tag: str, origin: Archive | Host | None) -> None:
        if isinstance(origin, Archive):
            await self._spread.load(origin)
        elif origin:
            await self._spread.copy(tag, await self._engine_on(origin))
        else:
            await self._spread.copy_from_any(tag)

    async def build(self, build: Build, on: Host | None) -> None:
        if await self._spread.pass_on(build.tag):
            return
        async with contextlib.AsyncExitStack() as stack:
            if on:
                engine = await self._engine_on(on)
            else:
                here, first = await stack.enter_async_context(own_engine()), self._batch[0]
                engine = here if isinstance(here, Engine) and not first.node.host.local else first
            before = await engine.image(build.tag)
            await build_image(engine, build, self._context)
            await self._spread.copy(build.tag, engine)
        own = self._spread.outcomes.get(engine.name)
        if isinstance(own, Placed) and not own.image.same_as(before):
            self._spread.outcomes[engine.name] = Placed(own.image, "built")

    async def _arrive(self, host: Host) -> Engine:
        return await find_answering_engine(await self._fleet.connect(host), self._prelude)

    async def _engine_on(self, host: Host) -> Engine:
        """Raises HostError."""
        if host not in self._arrivals:
            prelude = "" if host.local else self._prelude
            return await find_engine(await self._fleet.connect(host), prelude)
        engine = await self._arrivals[host]
        self._spread.add([engine])
        return engine
