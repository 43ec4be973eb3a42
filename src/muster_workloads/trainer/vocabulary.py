"""The embedding and the head. Under tensor parallelism each rank has some rows of their tables."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from muster_workloads.fusing import Function
from muster_workloads.loss import fused_loss
from muster_workloads.trainer.mesh import is_distributed, local
from muster_workloads.trainer.splitting import summed


def embed(table: Tensor, tokens: Tensor) -> Tensor:
    if table.is_cpu:  # its kernel sums a token's gradients in the table's own type
        table = table.float()
    if not is_distributed(table):
        return functional.embedding(tokens, table)
    rows, group, first = _rows(table)
    ids = tokens - first
    ours = (ids >= 0) & (ids < len(rows))
    part = functional.embedding(ids * ours, rows) * ours.unsqueeze(-1)
    return summed(part, group)


def head_loss(
    table: Any, x: Tensor, targets: Tensor, chunk: int | None, softmax: Function | None
) -> Tensor:
    """The mean loss. Without a `chunk` size, all logits are formed at once."""
    if chunk and is_distributed(table):
        rows, group, first = _rows(table)
        return fused_loss(x, rows, targets, chunk=chunk, group=group, first_id=first)
    if chunk:
        return fused_loss(x, table, targets, chunk=chunk, softmax=softmax)
    if is_distributed(table):
        logits: Any = functional.linear(type(table).from_local(x, table.device_mesh), table)
        logits = logits.full_tensor()
    else:
        logits = functional.linear(x, table)
    return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def _rows(table: Any) -> tuple[Tensor, dist.ProcessGroup, int]:
    """This rank's rows, the ranks that have the others, and the first row's id."""
    mesh = table.device_mesh
    return local(table), mesh.get_group(), -(-len(table) // mesh.size()) * mesh.get_local_rank()
