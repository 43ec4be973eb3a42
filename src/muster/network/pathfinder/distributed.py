"""Measuring between hosts through torch.distributed, and so over NCCL, RCCL or HCCL."""

from __future__ import annotations

from collections.abc import Sequence

from muster.fleet.fleet import fan_out, on_all
from muster.network.pathfinder.endpoints import Endpoint
from muster.network.pathfinder.matrix import Hop, Reading
from muster.network.pathfinder.ranks import JobEnvironment, RankGroup, RankProcess
from muster.network.pathfinder.tcp import TcpProber


class TorchProber:
    """Each accelerator sends to its like on the other host, so every rail carries its share."""

    def __init__(
        self, endpoints: Sequence[Endpoint], environment: JobEnvironment, tcp: TcpProber
    ) -> None:
        self.transport = self.device = ""
        self._tcp = tcp
        self._rails = max(1, min(environment.accelerators(end.node) for end in endpoints))
        self._ranks = {
            end.node.name: [RankProcess(end, local, environment) for local in range(self._rails)]
            for end in endpoints
        }
        self._all = [rank for ranks in self._ranks.values() for rank in ranks]

    async def open(self) -> None:
        """Raises HostError."""
        await on_all(rank.start() for rank in self._all)
        self.transport = f"torch.distributed ({self._all[0].facts['backend']})"
        self.device = self._all[0].facts["device"]

    async def close(self) -> None:
        await fan_out(rank.stop() for rank in self._all)

    async def measure(self, hops: Sequence[Hop], seconds: float) -> dict[Hop, Reading]:
        # Every back end begins over TCP, and takes far longer than this to give up.
        readings = {hop: r for hop, r in (await self._tcp.connect(hops)).items() if r.error}
        usable = [hop for hop in hops if hop not in readings]
        if len({host for hop in hops for host in hop}) == len(hops):  # a ring is one group
            sets = [] if readings else [usable]
        else:
            sets = [[hop] for hop in usable]
        groups = [self._group(these, rail) for these in sets for rail in range(self._rails)]
        await on_all(group.prepare() for group in groups)
        results = iter(await on_all(group.transfer(seconds) for group in groups))
        for these in sets:
            by_rail = [next(results) for _ in range(self._rails)]
            readings.update(zip(these, map(_combined, zip(*by_rail, strict=True)), strict=True))
        return readings

    def _group(self, hops: Sequence[Hop], rail: int) -> RankGroup:
        # A pair has the same group for both of its directions.
        hosts = sorted(hops[0]) if len(hops) == 1 else [sender for sender, _ in hops]
        place = {host: index for index, host in enumerate(hosts)}
        ranks = [self._ranks[host][rail] for host in hosts]
        return RankGroup(ranks, [(place[sender], place[receiver]) for sender, receiver in hops])


def _combined(rails: Sequence[Reading]) -> Reading:
    """A collective spreads its data evenly over the rails, so the slowest sets the pace."""
    slowest = min(rails, key=lambda reading: reading.gb_s)
    return Reading(slowest.gb_s * len(rails), slowest.latency_us, slowest.error)
