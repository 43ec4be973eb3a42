"""Whether a small graph has a ring of a given size, by dynamic programming over subsets.

One integer holds a bit for every subset of the nodes, so that a single shift extends all the
paths that end at one node.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

MOST_NODES = 20

Graph = Sequence[set[int]]  # the nodes that each node may send to


def find_ring(graph: Graph, size: int) -> list[int] | None:
    for start in range(len(graph) - size + 1):  # the ring's lowest node
        if ring := _ring_from(graph, start, size):
            return ring
    return None


def _ring_from(graph: Graph, start: int, size: int) -> list[int] | None:
    nodes = range(start + 1, len(graph))
    bit = {node: 1 << index for index, node in enumerate(nodes)}
    lacking = dict(zip(nodes, _subsets_lacking(len(nodes)), strict=True))
    # Bit S of layers[k][v] says that a path of k hops from `start` visits the set S and ends at v.
    layers = [{start: 1}]
    for _ in range(size - 1):
        arrivals = dict.fromkeys(nodes, 0)
        for end, subsets in layers[-1].items():
            for node in graph[end] & arrivals.keys():
                arrivals[node] |= subsets
        grown = {node: (arrivals[node] & lacking[node]) << bit[node] for node in nodes}
        layers.append({node: subsets for node, subsets in grown.items() if subsets})

    end = next((node for node in layers[-1] if start in graph[node]), -1)
    if end < 0:
        return None
    subset, ring = layers.pop()[end].bit_length() - 1, [end]
    for layer in reversed(layers):
        subset -= bit[end]
        end = next(n for n, subsets in layer.items() if end in graph[n] and subsets >> subset & 1)
        ring.append(end)
    return ring[::-1]


@functools.cache
def _subsets_lacking(count: int) -> list[int]:
    """For each of `count` nodes, the subsets that it is not in."""
    masks = []
    for index in range(count):
        mask = (1 << (1 << index)) - 1
        for wider in range(index + 1, count):
            mask |= mask << (1 << wider)
        masks.append(mask)
    return masks
