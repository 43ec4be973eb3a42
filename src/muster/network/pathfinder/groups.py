"""Racks, as the measurements show them: sets of hosts that are fast only among themselves."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence

from muster.network.pathfinder.matrix import LinkMatrix
from muster.network.pathfinder.rotations import components
from muster.network.pathfinder.search import hops

_FAST = 0.6  # of what a typical host's best link gives
_APART = 0.5  # links between groups give less than this share of those within


def fast_groups(matrix: LinkMatrix, hosts: Sequence[str]) -> list[list[str]]:
    """Empty where the network shows no such sets. A host with no fast link is in none."""
    place = {host: index for index, host in enumerate(hosts)}
    rates = {(place[a], place[b]): matrix.rate_in_company(a, b) for a, b in matrix.pairs(hosts)}
    best = [0.0] * len(hosts)
    for pair, rate in rates.items():
        for end in pair:
            best[end] = max(best[end], rate)
    limit = _FAST * statistics.median_high(best or [0.0])
    graph: dict[int, set[int]] = {}
    for (one, other), rate in rates.items():
        if rate > limit:
            graph.setdefault(one, set()).add(other)
            graph.setdefault(other, set()).add(one)
    parts = components(graph)
    group = {node: number for number, part in enumerate(parts) for node in part}
    within: list[float] = []
    between: list[float] = []
    for (one, other), rate in rates.items():
        if one in group and other in group:
            (within if group[one] == group[other] else between).append(rate)
    if not between or statistics.median(between) > _APART * statistics.median(within):
        return []
    return [[hosts[index] for index in sorted(part)] for part in parts]


def numbered(groups: Sequence[Sequence[str]]) -> dict[str, int]:
    return {host: number for number, group in enumerate(groups) for host in group}


def is_across(pair: Sequence[str], group: Mapping[str, int]) -> bool:
    """`group` is from `numbered`."""
    return len({group[host] for host in pair if host in group}) == 2


def crossings(ring: Sequence[str], groups: Sequence[Sequence[str]]) -> int:
    """How often the ring passes from one group to another."""
    group = numbered(groups)
    return sum(one != other for one, other in hops([group[h] for h in ring if h in group]))
