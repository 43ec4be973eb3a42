"""Each collective's buffers, its call and its right answer. Sizes are counted as in nccl-tests."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from muster_workloads.world import World

# Values repeat with a prime period, so that a block that lands in the wrong place is noticed.
_PERIOD = 1021
# At most this many ranks add to one element. Sums then stay below 256, exact even in bfloat16.
_MOST_TERMS = 32


@dataclass(frozen=True)
class Case:
    """One collective at one size, with its input filled in."""

    call: Callable[[], object]
    output: Tensor
    expected: Callable[[], Tensor | None]  # after the first call; None where it is undefined

    def wrong(self) -> int:
        expected = self.expected()
        return 0 if expected is None else int((self.output != expected).sum().item())


class Values:
    """What any rank holds at any position, which every rank can work out for itself."""

    def __init__(self, world: World, dtype: torch.dtype) -> None:
        self._world, self._dtype = world, dtype
        position = torch.arange(1, _PERIOD + 1).unsqueeze(0)
        rank = torch.arange(world.size).unsqueeze(1)
        mixed = (position * (position + 2 * rank + 7) * 2654435761) >> 9
        self._distinct = mixed % 251 + 1
        takes_part = (position + rank) % -(-world.size // _MOST_TERMS) == 0
        self._terms = (mixed % 7 + 1) * takes_part

    def of(self, rank: int, count: int, start: int = 0) -> Tensor:
        return self._repeated(self._distinct[rank], count, start)

    def term(self, count: int) -> Tensor:
        return self._repeated(self._terms[self._world.rank], count, 0)

    def total(self, count: int, start: int = 0) -> Tensor:
        return self._repeated(self._terms.sum(0), count, start)

    def blank(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=self._dtype, device=self._world.device)

    def _repeated(self, period: Tensor, count: int, start: int) -> Tensor:
        first = period.roll(-(start % _PERIOD)).to(self._dtype).to(self._world.device)
        return first.repeat(-(-count // _PERIOD))[:count]


def _all_reduce(world: World, values: Values, count: int) -> Case:
    data = values.term(count)
    return Case(lambda: dist.all_reduce(data), data, lambda: values.total(count))


def _reduce(world: World, values: Values, count: int) -> Case:
    data = values.term(count)
    return Case(
        lambda: dist.reduce(data, 0), data, lambda: None if world.rank else values.total(count)
    )


def _broadcast(world: World, values: Values, count: int) -> Case:
    data = values.blank(count) if world.rank else values.of(0, count)
    return Case(lambda: dist.broadcast(data, 0), data, lambda: values.of(0, count))


def _all_gather(world: World, values: Values, count: int) -> Case:
    mine, everyone = values.of(world.rank, count), values.blank(count * world.size)
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return Case(
        lambda: gather(everyone, mine),
        everyone,
        lambda: torch.cat([values.of(rank, count) for rank in range(world.size)]),
    )


def _reduce_scatter(world: World, values: Values, count: int) -> Case:
    terms, mine = values.term(count * world.size), values.blank(count)
    scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return Case(lambda: scatter(mine, terms), mine, lambda: values.total(count, count * world.rank))


def _all_to_all(world: World, values: Values, count: int) -> Case:
    sent, received = values.of(world.rank, count * world.size), values.blank(count * world.size)
    start = count * world.rank
    return Case(
        lambda: dist.all_to_all_single(received, sent),
        received,
        lambda: torch.cat([values.of(rank, count, start) for rank in range(world.size)]),
    )


def _sendrecv(world: World, values: Values, count: int) -> Case:
    sent, received = values.of(world.rank, count), values.blank(count)
    after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size

    def call() -> None:
        if world.size == 1:
            received.copy_(sent)
        else:
            for work in start_exchange(sent, after, received, before):
                work.wait()

    return Case(call, received, lambda: values.of(before, count))


def start_exchange(sent: Tensor, to: int | None, received: Tensor, source: int | None) -> list[Any]:
    """What to wait for, the receive first. One batch, or NCCL would deadlock in a ring."""
    steps = [] if source is None else [dist.P2POp(dist.irecv, received, source)]
    steps += [] if to is None else [dist.P2POp(dist.isend, sent, to)]
    return dist.batch_isend_irecv(steps) if steps else []


@dataclass(frozen=True)
class Collective:
    build: Callable[[World, Values, int], Case]
    test_name: str  # nccl-tests' program
    passes: int = 0  # how often each rank's link carries (n-1)/n of the data; 0 for all of it once
    split: bool = False  # the size is that of all the ranks' blocks together
    sums: bool = False
    rooted: bool = False

    def bus_factor(self, ranks: int) -> float:
        return self.passes * (ranks - 1) / ranks if self.passes else 1.0


COLLECTIVES = {
    "all_reduce": Collective(_all_reduce, "all_reduce_perf", passes=2, sums=True),
    "all_gather": Collective(_all_gather, "all_gather_perf", passes=1, split=True),
    "reduce_scatter": Collective(
        _reduce_scatter, "reduce_scatter_perf", passes=1, split=True, sums=True
    ),
    "broadcast": Collective(_broadcast, "broadcast_perf", rooted=True),
    "reduce": Collective(_reduce, "reduce_perf", sums=True, rooted=True),
    "all_to_all": Collective(_all_to_all, "alltoall_perf", passes=1, split=True),
    "sendrecv": Collective(_sendrecv, "sendrecv_perf"),
}
