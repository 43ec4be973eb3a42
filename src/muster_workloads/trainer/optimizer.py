"""AdamW on each rank's own part of the weights, with clipping by the whole model's norm.

torch's optimiser classes cannot fuse plain tensors with DTensors, and importing what they need
takes as long as importing torch. Its functional form has neither trouble.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.adamw import adamw

from muster_workloads.trainer.mesh import Mesh, is_distributed, local

_CLIP = 1.0


class Optimizer:
    def __init__(self, stage: nn.Module, mesh: Mesh) -> None:
        self._mesh = mesh
        self._weights: dict[str, Tensor] = dict(stage.named_parameters())
        self._means, self._squares = (
            {name: torch.zeros_like(weight) for name, weight in self._weights.items()}
            for _ in range(2)
        )
        # Both end stages have a GPT's embedding, and it counts once.
        counted = [mesh.first or name != "tokens" for name in self._weights]
        shares = [
            counts * _pieces(weight) / (mesh.data * mesh.tp)
            for counts, weight in zip(counted, self._weights.values(), strict=True)
        ]
        self._shares = torch.tensor(shares, device=mesh.device)  # 1 / the ranks with these values
        sizes = [weight.numel() for weight in self._weights.values()]
        self.parameters_of_stage = sum(n for n, c in zip(sizes, counted, strict=True) if c)
        self.parameters_of_rank = sum(local(weight).numel() for weight in self._weights.values())

    def state(self) -> dict[str, Tensor]:
        """All that a checkpoint needs, under names that do not depend on the layout."""
        kinds = {"weight": self._weights, "mean": self._means, "square": self._squares}
        return {f"{kind}.{n}": t.detach() for kind, some in kinds.items() for n, t in some.items()}

    @torch.no_grad()
    def step(self, number: int, rate: float) -> Tensor:
        """Take step `number`, counted from 1. Returns the gradient's norm before clipping."""
        grads = [_gradient(weight) for weight in self._weights.values()]
        norms = torch.stack([torch.linalg.vector_norm(grad) for grad in grads])
        square = (norms.square() * self._shares).sum()
        dist.all_reduce(square)
        norm = square.sqrt()
        torch._foreach_mul_(grads, (_CLIP / (norm + 1e-6)).clamp(max=1))
        weights, means, squares = (
            [local(tensor) for tensor in some.values()]
            for some in (self._weights, self._means, self._squares)
        )
        fused = self._mesh.device.type in ("cpu", "cuda")
        steps = torch.full([len(grads)], number - 1.0, device=self._mesh.device if fused else "cpu")
        adamw(
            *(weights, grads, means, squares, [], list(steps.unbind())),
            fused=fused,
            lr=rate,
            beta1=0.9,
            beta2=0.95,
            eps=1e-8,
            weight_decay=0.01,
            amsgrad=False,
            maximize=False,
        )
        return norm

    def clear(self) -> None:
        for weight in self._weights.values():
            weight.grad = None


def _pieces(weight: Any) -> int:
    """Into how many different parts a weight is cut."""
    if not is_distributed(weight):
        return 1
    cuts = zip(weight.device_mesh.shape, weight.placements, strict=True)
    return math.prod(size for size, placement in cuts if not placement.is_replicate())


def _gradient(weight: Any) -> Tensor:
    grad = weight.grad
    if is_distributed(weight) and grad.placements != weight.placements:
        grad = grad.redistribute(placements=weight.placements)
    return local(grad).contiguous()
