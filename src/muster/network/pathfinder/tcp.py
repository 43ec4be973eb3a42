"""Measuring over TCP between the agents."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence

from muster.agent.probes import links, net
from muster.core.errors import HostError
from muster.fleet.fleet import fan_out, on_all
from muster.network.pathfinder.endpoints import Endpoint
from muster.network.pathfinder.matrix import Hop, Reading

_CONNECT_TIMEOUT = 2.0  # time for one lost SYN
_MBIT_PER_STREAM = 25_000  # about what one core can push
_MOST_STREAMS = 8


class TcpProber:
    transport = "tcp"

    def __init__(self, endpoints: Sequence[Endpoint]) -> None:
        self._ends = {endpoint.node.name: endpoint for endpoint in endpoints}
        self._token = os.urandom(16).hex()
        self._ports: dict[str, int] = {}
        # The same for every pair, so that their figures can be compared.
        fastest = max((endpoint.own.mbit_s for endpoint in endpoints), default=0)
        self._streams = min(_MOST_STREAMS, max(1, math.ceil(fastest / _MBIT_PER_STREAM)))

    async def open(self) -> list[HostError]:
        """Returns the hosts that cannot listen. The listeners end with the agents at the latest."""
        ends = self._ends.values()
        peers = sorted({address for end in ends for address in (end.own.address, end.address)})
        results = await fan_out(
            end.node.call(links.listen, token=self._token, address=end.own.address, peers=peers)
            for end in ends
        )
        self._ports = {n: p for n, p in zip(self._ends, results, strict=True) if isinstance(p, int)}
        return [result for result in results if isinstance(result, HostError)]

    async def close(self) -> None:
        await fan_out(end.node.call(links.close, token=self._token) for end in self._ends.values())

    async def connect(self, hops: Sequence[Hop]) -> dict[Hop, Reading]:
        """Each hop's latency, or why it cannot connect."""
        results = await fan_out(
            self._ends[sender].node.call(
                links.connect,
                token=self._token,
                source=self._ends[sender].own.address,
                address=self._ends[receiver].address,
                port=self._ports[receiver],
                streams=self._streams,
                timeout=_CONNECT_TIMEOUT,
            )
            for sender, receiver in hops
        )
        await self._raise_for_lost([h for h, r in zip(hops, results, strict=True) if _failed(r)])
        return {
            hop: _failure(result) if isinstance(result, HostError) else Reading(0.0, result)
            for hop, result in zip(hops, results, strict=True)
        }

    async def measure(self, hops: Sequence[Hop], seconds: float) -> dict[Hop, Reading]:
        readings = await self.connect(hops)
        ready = [hop for hop in hops if not readings[hop].error]
        results = await fan_out(
            self._ends[sender].node.call(links.send, token=self._token, seconds=seconds)
            for sender, _ in ready
        )
        await self._raise_for_lost([h for h, r in zip(ready, results, strict=True) if _failed(r)])
        for hop, result in zip(ready, results, strict=True):
            if isinstance(result, HostError):
                readings[hop] = _failure(result)
            else:
                readings[hop] = Reading(result / 1e9, readings[hop].latency_us)
        return readings

    async def _raise_for_lost(self, failed: Sequence[Hop]) -> None:
        """A host that has died must not be recorded as a set of broken links."""
        await on_all(self._ends[host].node.call(net.addresses) for hop in failed for host in hop)


def _failed(result: object) -> bool:
    return isinstance(result, HostError)


def _failure(error: HostError) -> Reading:
    return Reading(error=error.problem.removeprefix("says: "))
