"""AdamW on each rank's own part of the weights, with clipping by the whole model's norm.

torch's optimiser classes cannot fuse plain tensors with DTensors, and importing what they need
takes as long as importing torch. Its functional form has neither trouble.

With offloading, the host keeps Adam's moments and the exact weights, and the device only the
weights in 16 bits and their gradients. The update still runs on the device, a piece at a time, so
the host need not wait, and its speed does not count.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.adamw import adamw

from muster_workloads.trainer.mesh import Mesh, is_distributed, local

_CLIP = 1.0
_PIECE = 1 << 24  # numbers of each offloaded tensor that visit the device at once


class Optimizer:
    def __init__(self, stage: nn.Module, mesh: Mesh, offload: bool) -> None:
        self._mesh, self._offload = mesh, offload
        zeros = _zeros_on_host if offload else torch.zeros_like
        self._weights: dict[str, Tensor] = dict(stage.named_parameters())
        self._means, self._squares = (
            {name: zeros(weight) for name, weight in self._weights.items()} for _ in range(2)
        )
        self._exact = {
            name: weight if weight.dtype == torch.float32 else zeros(weight)
            for name, weight in self._weights.items()
        }
        for rounded, exact in self._rounded():
            exact.copy_(rounded)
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
        kinds = {"weight": self._exact, "mean": self._means, "square": self._squares}
        return {f"{kind}.{n}": t.detach() for kind, some in kinds.items() for n, t in some.items()}

    def take_loaded(self) -> None:
        """After a checkpoint has been loaded into `state`."""
        for rounded, exact in self._rounded():
            rounded.copy_(exact)

    def _rounded(self) -> list[tuple[Tensor, Tensor]]:
        """The weights that are not the exact ones themselves, each with those."""
        pairs = zip(self._weights.values(), self._exact.values(), strict=True)
        return [(local(a.detach()), local(b)) for a, b in pairs if a is not b]

    @torch.no_grad()
    def step(self, number: int, rate: float) -> Tensor:
        """Take step `number`, counted from 1. Returns the gradient's norm before clipping."""
        grads = [_gradient(weight) for weight in self._weights.values()]
        norms = torch.stack(torch._foreach_norm(grads, 2, torch.float32))
        square = (norms.square() * self._shares).sum()
        dist.all_reduce(square)
        norm = square.sqrt()
        scale = (_CLIP / (norm + 1e-6)).clamp(max=1)
        weights, *state = (
            [local(tensor) for tensor in some.values()]
            for some in (self._weights, self._exact, self._means, self._squares)
        )
        if self._offload:
            for tensors in zip(weights, grads, *state, strict=True):
                for piece in zip(*(torch.split(t.view(-1), _PIECE) for t in tensors), strict=True):
                    self._update_from_host(number, rate, scale, *piece)
        else:
            torch._foreach_mul_(grads, scale)
            self._update(number, rate, weights, grads, *state[1:])
        return norm

    def _update_from_host(
        self, number: int, rate: float, scale: Tensor, weight: Tensor, grad: Tensor, *state: Tensor
    ) -> None:
        """`state` is the exact weight and the moments. They are home again by the time that the
        step's loss has been read."""
        queued, rounded = weight.is_cuda, weight.dtype != torch.float32
        homes = state if rounded else state[1:]
        visitors = [one.to(weight.device, non_blocking=queued, copy=True) for one in homes]
        exact, mean, square = visitors if rounded else (weight, *visitors)
        self._update(number, rate, [exact], [grad.float().mul_(scale)], [mean], [square])
        if rounded:
            weight.copy_(exact)
        for home, visitor in zip(homes, visitors, strict=True):
            home.copy_(visitor, non_blocking=queued)

    def _update(self, number: int, rate: float, *tensors: list[Tensor]) -> None:
        weights, grads, means, squares = tensors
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

    def clear(self) -> None:
        for weight in self._weights.values():
            weight.grad = None


def _zeros_on_host(weight: Any) -> Tensor:
    part = local(weight)
    zeros = torch.zeros(part.shape, dtype=torch.float32, device="cpu", pin_memory=part.is_cuda)
    if not is_distributed(weight):
        return zeros
    # DTensor.from_local would move it to the device. FSDP's own offloading does as we do.
    spec = weight._spec
    spec = dataclasses.replace(spec, tensor_meta=spec.tensor_meta._replace(dtype=torch.float32))
    spread: Tensor = type(weight.data)(zeros, spec, requires_grad=False)
    return spread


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
