"""TCCL's search for a ring of devices: a partial ring is worth what its hops give all at once."""

from __future__ import annotations

import heapq
from collections.abc import Awaitable, Callable, Sequence

from muster.network.pathfinder.search import hops

Measure = Callable[[Sequence[tuple[int, int]]], Awaitable[float]]

# Paths this close to the best count as equal, and the longest goes first. Without that, noise on
# an even machine would have every order tried.
TOLERANCE = 0.05


async def best_first(
    devices: int, measure: Measure, in_time: Callable[[], bool], tolerance: float = TOLERANCE
) -> tuple[list[int], bool]:
    """The ring, and whether the search ran to its end. One more hop never speeds up the others, so
    the first whole ring to come up is the best. Out of time, the longest path is completed."""
    by_length: list[list[tuple[float, list[int]]]] = [[] for _ in range(devices + 1)]
    by_length[1].append((-float("inf"), [0]))
    complete = True
    while True:
        complete = complete and in_time()
        tops = [heap for heap in by_length if heap]
        enough = max(-heap[0][0] for heap in tops) * (1 - tolerance) if complete else 0.0
        loss, path = heapq.heappop(next(heap for heap in reversed(tops) if -heap[0][0] >= enough))
        if len(path) == devices:
            return path, complete
        for device in range(devices):
            if device not in path:
                longer = [*path, device]
                rate = await measure(hops(longer)[: None if len(longer) == devices else -1])
                heapq.heappush(by_length[len(longer)], (max(loss, -rate), longer))
