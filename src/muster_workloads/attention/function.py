"""Attention round a ring, as an autograd function.

Forward, the keys and values circulate. Backward, either they circulate again with their gradients
(ring attention), or the queries do with theirs (BurstAttention), which is a quarter less.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from muster_workloads.attention import recompute
from muster_workloads.attention.blocks import Gradient, Output, add_gradients
from muster_workloads.attention.calls import Call, plan
from muster_workloads.attention.masks import Mask
from muster_workloads.attention.placement import Share, keys_before
from muster_workloads.attention.ring import Homeward, Ring
from muster_workloads.attention.sums import Sums


@dataclass(frozen=True)
class Route:
    ring: Ring
    layout: str
    burst: bool
    mask: Mask
    scale: float
    length: int  # of each member's share
    head_groups: int
    sums: Sums

    def share(self, member: int) -> Share:
        return Share(self.layout, self.ring.size, member, self.length, self.length)

    def calls(self, query_owner: int, key_owner: int, q: Tensor) -> list[Call]:
        return plan(self.mask, self.share(query_owner), self.share(key_owner), q)


class RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, route: Route) -> Tensor:
        def first_rows(rows: int) -> tuple[Tensor, Tensor]:
            work = functools.partial(_forward, route, rows)
            out, lse = _by_groups(work, (q, k, v), route.head_groups)
            return out, lse

        out, lse = recompute.attend(first_rows, route.length)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.route = route
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        # With few key heads, as in grouped-query attention, the keys are the smaller load.
        burst = ctx.route.burst and 3 * q.nbytes + 2 * lse.nbytes < 4 * k.nbytes
        backward = _queries_circulate if burst and ctx.route.ring.size > 1 else _keys_circulate
        work, tensors = (
            functools.partial(backward, ctx.route),
            (k, v, q, dense_rows(grad), out, lse),
        )
        return *_by_groups(work, tensors, ctx.route.head_groups), None


def dense_rows(tensor: Tensor) -> Tensor:
    """The kernels take any strides but the last."""
    return tensor if tensor.stride(-1) == 1 and 0 not in tensor.stride() else tensor.contiguous()


def _by_groups(
    work: Callable[..., Sequence[Tensor]], tensors: Sequence[Tensor], groups: int
) -> Sequence[Tensor]:
    """The blocks in flight and the partial sums take more room than attention's own tensors. So
    the heads go round the ring a group at a time, which divides that room by `groups`."""
    if groups == 1:
        return work(*tensors)
    wholes: list[Tensor] = []
    for number, group in enumerate(zip(*(t.chunk(groups, 1) for t in tensors), strict=True)):
        parts = work(*group)
        wholes = wholes or [_room_for(part, groups) for part in parts]
        for whole, part in zip(wholes, parts, strict=True):
            whole.chunk(groups, 1)[number].copy_(part)
        del parts, part  # before the next group's are made
    return wholes


def _room_for(part: Tensor, groups: int) -> Tensor:
    """Laid out by token, as the kernels' own results are, so a model joins its heads for free."""
    batch, heads, tokens, *rest = part.shape
    order = (0, 2, 1, 3)[: part.dim()]
    size = (batch, heads * groups, tokens, *rest)
    return torch.empty_permuted(size, order, dtype=part.dtype, device=part.device)


def _forward(route: Route, rows: int, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """For the first `rows` queries of each member. Only the keys that those see circulate."""
    ring, count = route.ring, route.length
    if rows < route.length and route.mask.causal:
        count = keys_before(route.layout, ring.size, route.length, rows)
    ours = dataclasses.replace(route.share(ring.member), count=rows)
    # Documents and windows cut rows of many lengths. A compiled kernel also wants each row to
    # start at a multiple of 16 bytes.
    regular = route.mask.is_plain and q.shape[-1] % 8 == 0
    output = Output(q[:, :, :rows], route.scale, (route.sums if regular else Sums()).blend)
    for owner, (keys, values) in ring.circulate((k[:, :, :count], v[:, :, :count])):
        theirs = dataclasses.replace(route.share(owner), count=count)
        output.attend(keys, values, plan(route.mask, ours, theirs, q))
    return output.result()


def _keys_circulate(route: Route, k: Tensor, v: Tensor, *queries: Tensor) -> list[Tensor]:
    keys, dq, homeward = (k, v), Gradient(queries[0]), Homeward(route.ring)
    for owner, block in route.ring.circulate(keys):
        theirs = [Gradient(tensor) for tensor in keys]
        calls = route.calls(route.ring.member, owner, queries[0])
        add_gradients([dq, *theirs], queries, block, calls, route.scale)
        homeward.pass_on(theirs)
    return [dq.result(), *homeward.result()]


def _queries_circulate(route: Route, k: Tensor, v: Tensor, *queries: Tensor) -> list[Tensor]:
    keys, (q, grad, out, lse) = (k, v), queries
    ours, homeward = [Gradient(tensor) for tensor in keys], Homeward(route.ring)
    numbers = torch.stack([*route.sums.projection(grad, out), lse])
    for owner, block in route.ring.circulate((q, grad, numbers)):
        dq, calls = Gradient(q), route.calls(owner, route.ring.member, q)
        if calls:
            visitor = queries if owner == route.ring.member else _with_stand_in(*block)
            add_gradients([dq, *ours], visitor, keys, calls, route.scale)
        homeward.pass_on([dq])
    return [*homeward.result(), *(total.result() for total in ours)]


def _with_stand_in(q: Tensor, grad: Tensor, numbers: Tensor) -> tuple[Tensor, ...]:
    projection, lse = numbers
    return q, grad, torch.mul(grad, projection.unsqueeze(-1), out=torch.empty_like(grad)), lse
