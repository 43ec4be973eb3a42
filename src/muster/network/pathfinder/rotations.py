"""Looking for a ring in a large undirected graph, by Pósa's rotations and extensions."""

from __future__ import annotations

import random
from collections.abc import Sequence

_STEPS_PER_NODE = 60

Graph = dict[int, set[int]]


def usable_parts(neighbours: Sequence[set[int]], size: int) -> list[Graph]:
    """The parts of the graph that could hold a ring of `size`. With none, there is no such ring."""
    graph = {node: set(others) for node, others in enumerate(neighbours)}
    lonely = [node for node in graph if len(graph[node]) < 2]
    while lonely:
        node = lonely.pop()
        for other in graph.pop(node, ()):
            graph[other].discard(node)
            if len(graph[other]) == 1:
                lonely.append(other)
    parts = [part for part in components(graph) if len(part) >= size]
    return [part for part in parts if len(part) > size or _drop_impossible_links(part)]


def find_ring(graph: Graph, size: int) -> list[int] | None:
    """None does not prove that there is no ring."""
    chance = random.Random(0)
    whole = size == len(graph)
    choices = {node: sorted(others) for node, others in graph.items()}
    free = set(graph)
    path = [min(graph, key=lambda node: len(graph[node]))]
    free.remove(path[0])
    for _ in range(_STEPS_PER_NODE * size + 2000):
        end = path[-1]
        if len(path) < size and (onward := graph[end] & free):
            # The node with the fewest links is the likeliest to be stranded.
            path.append(min(onward, key=lambda node: len(graph[node])))
            free.remove(path[-1])
        elif len(path) == size and path[0] in graph[end]:
            return path
        elif chance.random() < 0.05:
            path.reverse()
        elif (pivot := chance.choice(choices[end])) in free:
            free.add(path.pop(0))  # the path has its full length, and slides on
            path.append(pivot)
            free.remove(pivot)
        else:
            after = path.index(pivot) + 1
            # A node with only two links needs both, so a rotation seldom pays for cutting one.
            needed = whole and min(len(graph[pivot]), len(graph[path[after]])) == 2
            if not needed or chance.random() < 0.05:
                path[after:] = path[: after - 1 : -1]
    return None


def components(graph: Graph) -> list[Graph]:
    unseen, parts = set(graph), []
    while unseen:
        reached = [min(unseen)]
        unseen.remove(reached[0])
        for node in reached:
            new = graph[node] & unseen
            unseen -= new
            reached.extend(new)
        parts.append({node: graph[node] for node in reached})
    return parts


def _drop_impossible_links(graph: Graph) -> bool:
    """A ring through every node uses both links of a node that has only two. A node that two such
    neighbours need can use no other link. False if that leaves some node short."""
    waiting = {other for node in graph if len(graph[node]) == 2 for other in graph[node]}
    while waiting:
        node = waiting.pop()
        needy = {other for other in graph[node] if len(graph[other]) == 2}
        if len(needy) > 2:
            return False
        if len(needy) == 2 and len(graph[node]) > 2:
            dropped, graph[node] = graph[node] - needy, needy
            for other in dropped:
                graph[other].remove(node)
            for changed in (node, *dropped):
                if len(graph[changed]) == 2:
                    waiting |= graph[changed]
    return True
