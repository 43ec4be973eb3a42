"""What the `image` and `compose` commands share."""

from __future__ import annotations

import dataclasses
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any

from muster.cli.hosts import load_hosts, note_errors, on_fleet
from muster.cli.views.transfers import finalize, transfer_view
from muster.core.errors import HostError, InputError, MusterError

if TYPE_CHECKING:
    from muster.core.cluster import Host
    from muster.core.environment import Environment
    from muster.fleet.fleet import Fleet
    from muster.transfer.images.engine import Engine
    from muster.transfer.images.spread import Outcomes, Placed, Spread
    from muster.transfer.relay.payload import TransferContext

_THIS_MACHINE = ("local", "localhost", "controller")


class Hosts:
    """The hosts that a command's flags choose, and what their container programs need."""

    def __init__(self, choice: dict[str, Any], changes: bool = True) -> None:
        from muster.config.environment import EnvironmentBuilder

        self.builder = EnvironmentBuilder()
        self._loaded = load_hosts(**choice, changes=changes, builder=self.builder)
        self._choice = choice
        self.cluster = self._loaded.cluster

    def environment(self, *keys: str) -> Environment:
        """Only these keys of the cluster file, since others may have a run's placeholders."""
        from muster.config.environment import EnvironmentKeys
        from muster.config.templates import Scope

        values = {key: getattr(self._loaded.keys, key) for key in ("pre_setup", "modules", *keys)}
        return self.builder.build(EnvironmentKeys.model_construct(**values), Scope())

    @property
    def prelude(self) -> str:
        from muster.launch.prelude import host_prelude

        return host_prelude([self.environment()])

    def one(self, name: str) -> Host:
        """The host that a flag names. It need not be among those that are to be changed."""
        from muster.transfer.this_machine import HERE

        if known := [host for host in self.cluster.hosts if name in (host.name, host.target)]:
            return known[0]
        if name in _THIS_MACHINE:
            return HERE
        found = load_hosts(hosts=name, cluster=self._choice["cluster"]).cluster.hosts
        if len(found) > 1:
            raise InputError(f'"{name}" is {len(found)} hosts. Name one.')
        return found[0]


@dataclasses.dataclass(frozen=True)
class ImageDistribution:
    fleet: Fleet
    engines: list[Engine]  # of this wave
    spread: Spread
    setting: TransferContext
    prelude: str
    arrivals: Mapping[Host, Awaitable[Engine]]

    async def engine_on(self, host: Host) -> Engine:
        """Raises HostError."""
        from muster.transfer.images.engine import find_engine

        if host not in self.arrivals:
            return await find_engine(
                await self.fleet.connect(host), self.prelude * (not host.local)
            )
        engine = await self.arrivals[host]
        self.spread.add([engine])
        return engine


def spread_image(
    hosts: Hosts, name: str, as_json: bool, work: Callable[[ImageDistribution], Awaitable[None]]
) -> None:
    """Await `work` for each wave of the hosts that have an engine, and report on all."""
    import asyncio

    from muster.fleet.fleet import sort_out
    from muster.fleet.tasks import ready_batches
    from muster.transfer.images.engine import find_answering_engine
    from muster.transfer.images.spread import Spread

    prelude = hosts.prelude

    async def on_all(fleet: Fleet) -> Outcomes:
        async def arrive(host: Host) -> Engine:
            return await find_answering_engine(await fleet.connect(host), prelude)

        arrivals = {host: asyncio.ensure_future(arrive(host)) for host in fleet.cluster.hosts}
        spread, unfit = Spread([], setting), dict[str, HostError]()
        try:
            async for wave in ready_batches(arrivals.values()):
                engines, errors = sort_out(wave)
                unfit.update(errors)
                if engines:
                    spread.add(engines)
                    await work(
                        ImageDistribution(fleet, engines, spread, setting, prelude, arrivals)
                    )
        except MusterError as error:
            if as_json and not isinstance(error, InputError):
                why = f"did not get {name}: {str(error).rstrip('.')}"
                failed = {host.name: HostError(host.name, why) for host in arrivals}
                return {**failed, **spread.outcomes, **unfit}
            blamed = error.host if isinstance(error, HostError) else None
            note_errors({host: error for host, error in unfit.items() if host != blamed})
            raise
        return {**unfit, **spread.outcomes}

    with transfer_view(hosts.cluster) as setting:
        outcomes = on_fleet(hosts.cluster, on_all)
    report(hosts, name, outcomes, as_json)


def report(hosts: Hosts, name: str, outcomes: Outcomes, as_json: bool) -> None:
    def text(placed: Placed) -> str:
        return f"{name} is {placed.image.short}, {placed.how}"

    def fields(placed: Placed) -> dict[str, Any]:
        status = "changed" if placed.changed else "unchanged"
        return {"status": status, "id": placed.image.id, "how": placed.how}

    finalize(hosts.cluster, outcomes, as_json, text, fields, image=name)
