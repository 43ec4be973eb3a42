"""The forward and backward passes of one step, over its micro-batches."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from muster_workloads.releases import torch_since
from muster_workloads.trainer.data import Batch
from muster_workloads.trainer.mesh import Mesh, local

Lap = Callable[[str], None]  # told as each part of a step ends


class OneBucket(nn.Module):
    """Replicas of a model whose gradients fit in one of DDP's buckets. DDP would have nothing to
    overlap, and what it imports doubles the time to start."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        _as_one([weight.detach() for weight in self.parameters()], lambda t: dist.broadcast(t, 0))

    def forward(self, *inputs: Tensor, **named: Tensor | None) -> Any:
        return self.module(*inputs, **named)

    def average_gradients(self) -> None:
        grads = [local(weight.grad) for weight in self.parameters()]
        _as_one(grads, lambda flat: dist.all_reduce(flat.div_(dist.get_world_size())))


def _as_one(tensors: list[Tensor], change: Callable[[Tensor], object]) -> None:
    flat = torch.cat([tensor.flatten() for tensor in tensors]).float()
    change(flat)
    sizes = [tensor.numel() for tensor in tensors]
    for tensor, part in zip(tensors, torch.split(flat, sizes), strict=True):
        tensor.copy_(part.view_as(tensor))


class Accumulation:
    """One micro-batch after another. Replicas exchange gradients only during the last."""

    def __init__(self, model: nn.Module, mesh: Mesh, micro_batch: int) -> None:
        self._model, self._mesh, self._size = model, mesh, micro_batch

    def run(self, batch: Batch, lap: Lap) -> Tensor:
        """Leaves the gradients in the parameters, and returns this rank's mean loss."""
        losses, rows = [], len(batch.tokens)
        for start in range(0, rows, self._size):
            *inputs, ids = (p if p is None else p[start : start + self._size] for p in batch)
            # Sharded gradients are reduced every time, or each rank would hold them whole.
            with _exchanging(self._model, self._mesh.fsdp or start + self._size == rows):
                loss = self._model(*inputs, documents=ids)
                lap("forward")
                loss.backward()
                lap("backward")
            losses.append(loss.detach())
        if isinstance(self._model, OneBucket):
            self._model.average_gradients()
            lap("backward")
        return torch.cat(losses).sum()


class Pipeline:
    """torch's 1F1B schedule, or GPipe's when there are fewer micro-batches than stages."""

    def __init__(
        self, model: nn.Module, mesh: Mesh, count: int, between: Tensor, tied: Tensor | None
    ) -> None:
        """`between` is like what one stage hands the next. `tied` is the embedding, where the
        first and the last stage both have it."""
        from torch.distributed import pipelining

        self._model, self._mesh, self._tied = model, mesh, tied
        tokens = between.new_zeros(between.shape[:2], dtype=torch.long)
        stage = pipelining.PipelineStage(
            model,
            mesh.stage,
            mesh.pp,
            mesh.device,
            input_args=(tokens if mesh.first else between,),
            output_args=(between.new_zeros(1).float().requires_grad_() if mesh.last else between,),
            group=mesh.devices.get_group("pp"),
        )
        if not torch_since(2, 13):
            _mend_handshake(stage)
        kind: Any = pipelining.Schedule1F1B if count >= mesh.pp else pipelining.ScheduleGPipe
        try:  # each micro-batch's loss is scaled already
            self._schedule = kind(stage, count, lambda loss, _: loss.sum(), scale_grads=False)
        except ValueError as error:  # some releases want a micro-batch for each stage
            raise SystemExit(f"{error} Raise --global-batch, or lower --micro-batch.") from None
        ends = mesh.devices.mesh.flatten(1)[[0, -1]].T.tolist()
        self._ends = dist.new_subgroups_by_enumeration(ends)[0]  # type: ignore[no-untyped-call]

    def run(self, batch: Batch, lap: Lap) -> Tensor:
        losses: list[Tensor] = []
        inputs = {"targets": batch.targets}
        if batch.documents is not None:
            inputs["documents"] = batch.documents
        first = (batch.tokens,) if self._mesh.first else ()
        last = {"target": batch.targets, "losses": losses} if self._mesh.last else {}
        with _exchanging(self._model, False):  # the schedule turns it on for the last backward
            self._schedule.step(*first, **inputs, **last)
        if self._tied is not None:
            dist.all_reduce(local(self._tied.grad), group=self._ends)
        lap("pipeline")
        return sum((loss.detach() for loss in losses), torch.zeros((), device=self._mesh.device))


def _mend_handshake(stage: Any) -> None:
    """In torch 2.9 the stages greet each other with an int64 and expect a float32. Gloo aborts."""

    def operations() -> list[dist.P2POp]:
        found: list[dist.P2POp] = type(stage)._get_init_p2p_neighbors_ops(stage)
        for operation in found:
            operation.tensor = operation.tensor.float()
        return found

    stage._get_init_p2p_neighbors_ops = operations


@contextlib.contextmanager
def _exchanging(model: Any, wanted: bool) -> Iterator[None]:
    if hasattr(model, "set_requires_gradient_sync"):
        model.set_requires_gradient_sync(wanted)
    quiet = isinstance(model, DistributedDataParallel) and not wanted
    with model.no_sync() if quiet else contextlib.nullcontext():
        yield
