"""Ulysses: ranks trade their tokens of all heads for all tokens of some heads, and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from muster_workloads.attention.wire import Wire

HEADS, TOKENS = 1, 2


class AllToAll(torch.autograd.Function):
    """Cuts each tensor along `cut`, gives a piece to each of `peers`, and joins what it gets."""

    @staticmethod
    def forward(
        ctx: Any, wire: Wire, peers: Sequence[int], place: int, cut: int, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.back = (wire, peers, place, HEADS + TOKENS - cut)
        return _trade(wire, peers, place, cut, tensors)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        wire, peers, place, cut = ctx.back
        return None, None, None, None, *_trade(wire, peers, place, cut, grads)


def _trade(
    wire: Wire, peers: Sequence[int], place: int, cut: int, tensors: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    pieces = [list(tensor.chunk(len(peers), cut)) for tensor in tensors]
    others = [(row, at) for row in pieces for at in range(len(peers)) if at != place]
    ranks = [peers[at] for _, at in others]
    received = wire.exchange([row[at] for row, at in others], ranks, ranks).wait()
    for (row, at), piece in zip(others, received, strict=True):
        row[at] = piece
    return tuple(torch.cat(row, HEADS + TOKENS - cut) for row in pieces)
