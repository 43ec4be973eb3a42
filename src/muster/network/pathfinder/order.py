"""Applying a saved ring to a run's hosts, which may be only some of those that were measured."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from muster.core import hostlist
from muster.core.errors import HostError
from muster.core.order import HostOrder
from muster.network.pathfinder.polish import polish
from muster.network.pathfinder.search import hops, widest_ring

# Another order must be this much faster at its slowest hop to displace the saved one.
_GAIN = 1.25


def arrange(order: HostOrder | None, names: Sequence[str], count: int | None = None) -> list[str]:
    """`names` in the order of their ranks. With `count`, that many come first as the best ring
    among them, and the others follow. Raises HostError for a host that the file does not know."""
    if order is None:
        return list(names)
    known = [*order.ring, *order.left_out]
    if strangers := sorted(set(names).difference(known)):
        advice = f"{difference(known, names)} Measure them with `muster net path`."
        raise HostError(strangers[0], f"is not in {order.source}", advice, "environment")
    present = set(names)
    lineup = [name for name in known if name in present]
    count = min(count or len(lineup), len(lineup))
    if tuple(lineup[:count]) == order.ring:
        return lineup
    # The hosts that the search left out, and then the slow ones, serve only when they must.
    pool = lineup
    for unwanted in (set(order.left_out), set(order.slow_hosts)):
        if len(rest := [name for name in pool if name not in unwanted]) >= count:
            pool = rest
    ring = _Subset(order, pool).best(count)
    taken = set(ring)
    return ring + [name for name in lineup if name not in taken]


def difference(saved: Collection[str], wanted: Collection[str]) -> str:
    """Sentences that say how a file's hosts differ from the ones in use."""
    in_file, in_use = set(saved), set(wanted)
    parts = {
        "The file lacks": [name for name in wanted if name not in in_file],
        "Only the file has": [name for name in saved if name not in in_use],
    }
    return " ".join(f"{lead} {hostlist.fold(names)}." for lead, names in parts.items() if names)


class _Subset:
    """Leaving a host out makes neighbours of two hosts that the ring may have kept apart."""

    def __init__(self, order: HostOrder, pool: list[str]) -> None:
        self._saved = order.gb_s
        self._pool = pool
        self._fine = max((rate for row in order.gb_s.values() for rate in row.values()), default=1)
        # A pair that was not measured is taken to be as good as the ring's slowest hop.
        in_ring = (self._measured(*hop) for hop in hops(order.ring))
        self._unknown = min((rate for rate in in_ring if rate), default=self._fine)

    def best(self, count: int) -> list[str]:
        everyone = list(range(len(self._pool)))
        stretches = (everyone[at : at + count] for at in range(len(everyone) - count + 1))
        ring = next(stretches)
        for stretch in stretches:
            if self._worst(ring) * _GAIN >= self._fine:
                break
            ring = self._better(ring, stretch)
        if self._worst(ring) * _GAIN < self._fine:
            ring = self._better(ring, polish(ring, self._cost))
        if self._worst(ring) * _GAIN < self._fine:
            rates = [{b: self._rate(a, b) for b in everyone if b != a} for a in everyone]
            ring = self._better(ring, polish(widest_ring(rates, count).ring, self._cost))
        return [self._pool[index] for index in ring]

    def _better(self, ring: list[int], other: list[int]) -> list[int]:
        return other if self._worst(other) > self._worst(ring) * _GAIN else ring

    def _worst(self, ring: list[int]) -> float:
        return min((self._rate(*hop) for hop in hops(ring)), default=self._fine)

    def _cost(self, one: int, other: int) -> float:
        # Hosts that are near each other in the saved ring are likely to share a switch.
        distance = abs(one - other) / len(self._pool)
        return (self._fine / max(self._rate(one, other), self._fine / 1e4)) ** 2 + distance / 2

    def _rate(self, one: int, other: int) -> float:
        rate = self._measured(self._pool[one], self._pool[other])
        return self._unknown if rate is None else rate

    def _measured(self, one: str, other: str) -> float | None:
        return self._saved.get(one, {}).get(other, self._saved.get(other, {}).get(one))
