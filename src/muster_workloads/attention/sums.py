"""The arithmetic around the kernels that takes several passes over memory, unless compiled."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from muster_workloads.attention.kernels import wide
from muster_workloads.fusing import Function, Fused


def _blend(total: Tensor, out: Tensor, share: Tensor) -> tuple[Tensor]:
    """Move the wide `total` that `share` of the way to `out`. lerp would need a wide copy."""
    return (total.mul_(1 - share).addcmul_(out, share),)


def _projection(grad: Tensor, out: Tensor) -> tuple[Tensor]:
    """D / |dO|^2 for each row, where D is the dot product of dO and O.

    The kernels want O, but only to form D. This multiple of dO gives the same D, so one number
    travels in place of a row of O. Scaling by the largest entry keeps the squares in range."""
    largest = torch.maximum(grad.amax(-1, keepdim=True), -grad.amin(-1, keepdim=True))
    largest = largest.to(dtype := wide(grad.dtype)).clamp_(min=torch.finfo(dtype).tiny ** 0.75)
    unit = grad / largest
    square = torch.linalg.vector_norm(unit, dim=-1).square_().clamp_(min=1)
    return (unit.mul_(out).sum(-1).div_(square).div_(largest.squeeze(-1)),)


class Sums(NamedTuple):
    blend: Function = _blend
    projection: Function = _projection

    @staticmethod
    def compiled() -> Sums:
        return Sums(Fused(_blend), Fused(_projection))
