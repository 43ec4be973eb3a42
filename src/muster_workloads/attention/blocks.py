"""One share of queries against one share of keys, tile by tile, summed into running results."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from muster_workloads.attention import kernels
from muster_workloads.attention.masks import Tile

_ALL = slice(None)


class Output:
    """Attention over the keys seen so far, and its log-sum-exp."""

    def __init__(self, q: Tensor, scale: float) -> None:
        self._q = q
        self._scale = scale
        self._sums: tuple[Tensor, Tensor] | None = None

    def attend(self, k: Tensor, v: Tensor, tiles: Sequence[Tile]) -> None:
        kernel = kernels.choose(self._q)
        for tile in tiles:
            rows, columns = (tile.batch, _ALL, tile.queries), (tile.batch, _ALL, tile.keys)
            q = self._q[rows]
            q, keys, values = _turned(tile, q, *_for_each_head(kernel, q, k[columns], v[columns]))
            results = kernel.forward(q, keys, values, tile.shape != "full", self._scale)
            out, lse = _turned(tile, *results)
            if self._sums is None and q.shape == self._q.shape:
                self._sums = out, lse
                continue
            total, total_lse = (whole[rows] for whole in self._widened())
            torch.logaddexp(total_lse, lse, out=total_lse)
            total.lerp_(out.to(total.dtype), (lse - total_lse).exp_().unsqueeze(-1))

    def result(self) -> tuple[Tensor, Tensor]:
        out, lse = self._sums or self._widened()
        return out.to(self._q.dtype), lse

    def _widened(self) -> tuple[Tensor, Tensor]:
        q, wide = self._q, kernels.wide(self._q.dtype)
        out, lse = self._sums or (
            torch.zeros_like(q, dtype=wide),
            q.new_full(q.shape[:3], -torch.inf, dtype=wide),
        )
        self._sums = out.to(wide), lse
        return self._sums


class Gradient:
    """A sum of parts. A first part that covers everything is kept as it is, with no copy."""

    def __init__(self, like: Tensor) -> None:
        self._like = like
        self._sum: Tensor | None = None

    def add(self, part: Tensor, where: tuple[slice, ...] = (_ALL,)) -> None:
        wide = kernels.wide(part.dtype)
        if self._sum is None and part.shape == self._like.shape:
            self._sum = part
            return
        if self._sum is None:
            self._sum = part.new_zeros(self._like.shape, dtype=wide)
        self._sum = self._sum.to(wide)
        self._sum[where].add_(part)

    def result(self) -> Tensor:
        return torch.zeros_like(self._like) if self._sum is None else self._sum.to(self._like.dtype)


def add_gradients(
    sums: Sequence[Gradient],
    queries: Sequence[Tensor],
    keys: Sequence[Tensor],
    tiles: Sequence[Tile],
    scale: float,
) -> None:
    """Add to the `sums` for q, k and v. `keys` is k and v. `queries` is q, the output's gradient,
    and the output and log-sum-exp over the whole sequence."""
    kernel = kernels.choose(queries[0])
    for tile in tiles:
        rows, columns = (tile.batch, _ALL, tile.queries), (tile.batch, _ALL, tile.keys)
        q, grad, out, lse = (tensor[rows] for tensor in queries)
        k, v = _for_each_head(kernel, q, keys[0][columns], keys[1][columns])
        saved = tuple(_turned(tile, grad, q, k, v, out, lse))
        dq, dk, dv = _turned(tile, *kernel.backward(saved, tile.shape != "full", scale))
        if (heads := keys[0].shape[1]) != k.shape[1]:
            dk, dv = (torch.unflatten(part, 1, (heads, -1)).sum(2) for part in (dk, dv))
        for total, part, where in zip(sums, (dq, dk, dv), (rows, columns, columns), strict=True):
            total.add(part, where)


def _turned(tile: Tile, *tensors: Tensor) -> list[Tensor]:
    """With the tokens in reverse order, an upper triangle is a causal one."""
    return [tensor.flip(2) for tensor in tensors] if tile.shape == "upper" else list(tensors)


def _for_each_head(kernel: kernels.Kernel, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    group = q.shape[1] // k.shape[1]
    if group == 1 or kernel.grouped:
        return [k, v]
    return [k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)]
