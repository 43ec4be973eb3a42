"""Summing gradients in fp32 where the weights are in 16 bits, and so their gradients are too.

A sum in 16 bits stops growing once it is a few hundred times as large as its parts.
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import GradBucket

from muster_workloads.trainer.mesh import local


def over_passes(module: nn.Module, passes: int) -> None:
    """Each step has that many backward passes."""
    if passes > 2:  # one addition rounds once in any type
        for weight in module.parameters():
            weight.register_post_accumulate_grad_hook(_Sum(passes).add)  # type: ignore[no-untyped-call]


class _Sum:
    """It hands its sum back before the last pass, in which replicas exchange their gradients."""

    def __init__(self, passes: int) -> None:
        self._passes, self._done = passes, 0
        self._sum: Tensor | None = None

    def add(self, weight: Tensor) -> None:
        self._done = (self._done + 1) % self._passes
        if not self._done:
            return
        part = local(weight.grad)
        total = part.float() if self._sum is None else self._sum.add_(part)
        if self._done == self._passes - 1:
            part.copy_(total)
            self._sum = None
        else:
            self._sum, weight.grad = total, None


# DDP checks this signature, and takes no annotations that are strings.
def over_replicas(group: dist.ProcessGroup, bucket: GradBucket) -> torch.futures.Future[Tensor]:
    """A hook for DDP that averages a bucket."""
    narrow = bucket.buffer()
    wide = narrow.float().div_(dist.get_world_size(group))
    arrived = dist.all_reduce(wide, group=group, async_op=True).get_future()
    done: torch.futures.Future[Tensor] = arrived.then(lambda sums: narrow.copy_(sums.value()[0]))
    return done
