"""Tensor parallelism's two exchanges: into the work that its ranks split, and out of it."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def shared(whole: Tensor, group: dist.ProcessGroup) -> Tensor:
    """What all ranks have, and each uses for its part. Backward, its gradients are summed."""
    same: Tensor = _Share.apply(whole, group)  # type: ignore[no-untyped-call]
    return same


def summed(part: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Across ranks that all go on to compute the same thing from it. It overwrites `part`."""
    whole: Tensor = _Sum.apply(part, group)  # type: ignore[no-untyped-call]
    return whole


class _Share(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        grad = grad.contiguous()  # a product has just made it, so nothing else reads it
        dist.all_reduce(grad, group=ctx.group)
        return grad, None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: dist.ProcessGroup) -> Tensor:
        whole = part.detach().contiguous()
        dist.all_reduce(whole, group=group)
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
