"""Lowering the sum of a ring's costs. Among rings with the same slowest hop, this finds one that
has few slow hops, which is what matters when they share an uplink."""

from __future__ import annotations

from collections.abc import Callable, Sequence

Cost = Callable[[int, int], float]  # the same in both directions

# A change must gain this share of what the cheapest hop costs, so that it is not made for noise.
_WORTHWHILE = 0.05
_MOST_PASSES = 20


def polish(ring: Sequence[int], cost: Cost) -> list[int]:
    """Reverse stretches of the ring (2-opt) and move single nodes, for as long as that pays."""
    ring = list(ring)
    if len(ring) < 4:
        return ring
    for _ in range(_MOST_PASSES):
        before = list(ring)
        for node in before:
            at = ring.index(node)
            ring = _improve_closing_hop(ring[at:] + ring[:at], cost)
        if _canonical(ring) == _canonical(before):
            break
    return _canonical(ring)


def _improve_closing_hop(ring: list[int], cost: Cost) -> list[int]:
    """The best change that does away with the hop from the last node to the first."""
    first, last = ring[0], ring[-1]
    costs = [cost(ring[at - 1], node) for at, node in enumerate(ring)]  # of the hop into each
    least = min(costs) * _WORTHWHILE
    if costs[0] - min(costs) <= least and len(ring) > 32:
        return ring  # in a long ring, only the dear hops are worth the time
    best, gain = ring, least
    lifted = costs[0] + costs[1] - cost(last, ring[1])
    for at in range(2, len(ring)):
        left, right = ring[at - 1], ring[at]
        to_right = cost(first, right)
        reversal = costs[0] + costs[at] - cost(last, left) - to_right
        if reversal > gain:
            best, gain = ring[at - 1 :: -1] + ring[at:], reversal
        move = lifted + costs[at] - cost(left, first) - to_right
        if move > gain:
            best, gain = [*ring[1:at], first, *ring[at:]], move
    return best


def _canonical(ring: list[int]) -> list[int]:
    """From its lowest node, towards the lower of that node's neighbours."""
    at = ring.index(min(ring))
    ring = ring[at:] + ring[:at]
    return ring if ring[1] < ring[-1] else [ring[0], *ring[:0:-1]]
