"""One share of queries against one share of keys, call by call, summed into running results."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from muster_workloads.attention.calls import Call
from muster_workloads.attention.kernels import wide
from muster_workloads.attention.tokens import EVERY, Tokens
from muster_workloads.fusing import Function


class Output:
    """Attention over the keys seen so far, and its log-sum-exp."""

    def __init__(self, q: Tensor, scale: float, blend: Function) -> None:
        self._q = q
        self._scale = scale
        self._blend = blend
        self._sums: tuple[Tensor, Tensor] | None = None

    def attend(self, k: Tensor, v: Tensor, calls: Sequence[Call]) -> None:
        for call in calls:
            rows, columns = call.queries, call.keys
            q = rows.take(self._q)
            out, lse = call.forward(q, columns.take(k), columns.take(v), self._scale)
            if self._sums is None and q.shape == self._q.shape:
                self._sums = out, lse
                continue
            wholes = self._widened()
            total, total_lse = map(rows.take, wholes)
            self._merge(total, total_lse, out, lse)
            rows.put_back(wholes[0], total)
            rows.put_back(wholes[1], total_lse)

    def result(self) -> tuple[Tensor, Tensor]:
        out, lse = self._sums or self._widened()
        return out.to(self._q.dtype), lse

    def _widened(self) -> tuple[Tensor, Tensor]:
        q, dtype = self._q, wide(self._q.dtype)
        out, lse = self._sums or (
            torch.zeros_like(q, dtype=dtype),
            q.new_full(q.shape[:3], -torch.inf, dtype=dtype),
        )
        self._sums = out.to(dtype), lse
        return self._sums

    def _merge(self, total: Tensor, total_lse: Tensor, out: Tensor, lse: Tensor) -> None:
        share = (lse - total_lse).sigmoid_().unsqueeze(-1)
        torch.logaddexp(total_lse, lse, out=total_lse)
        if out.dtype == total.dtype:
            total.lerp_(out, share)
        else:
            self._blend(total, out, share)


class Gradient:
    """A sum of parts, which it may overwrite. An addition rounds once in any type, so only three
    or more parts need a wide sum, and one part needs no copy."""

    def __init__(self, like: Tensor) -> None:
        self._like = like
        self._sum: tuple[Tensor, Tokens] | None = None

    def add(self, part: Tensor, where: Tokens = EVERY) -> None:
        if self._sum is None:
            self._sum = part, where
            return
        total = self._whole(wide(part.dtype))
        where.add(total, part)
        self._sum = total, EVERY

    def result(self, last: Tensor | None = None) -> Tensor:
        """`last` is one more part, for all tokens."""
        if last is None:
            return self._whole(self._like.dtype)
        if self._sum is not None:
            self._sum[1].add(last, self._sum[0])
        return last

    def _whole(self, dtype: torch.dtype) -> Tensor:
        if self._sum is not None and self._sum[0].shape == self._like.shape:
            return self._sum[0].to(dtype)
        total = self._like.new_zeros(self._like.shape, dtype=dtype)
        if self._sum is not None:
            self._sum[1].add(total, self._sum[0])
        return total


def add_gradients(
    sums: Sequence[Gradient],
    queries: Sequence[Tensor],
    keys: Sequence[Tensor],
    calls: Sequence[Call],
    scale: float,
) -> None:
    """Add to the `sums` for q, k and v. `keys` is k and v. `queries` is q, the output's gradient,
    and the output and log-sum-exp over the whole sequence."""
    for call in calls:
        rows, columns = call.queries, call.keys
        q, grad, out, lse = map(rows.take, queries)
        parts = call.backward((grad, q, *map(columns.take, keys), out, lse), scale)
        for total, part, where in zip(sums, parts, (rows, columns, columns), strict=True):
            total.add(part, where)
