"""One pipeline stage of the model. With one stage, that is all of it."""

from __future__ import annotations

import argparse
import functools
from typing import Any

import torch
from torch import Tensor, nn

from muster_workloads.attention import ContextParallel, Mask, checkpoint
from muster_workloads.attention.choice import torch_agrees
from muster_workloads.loss import compiled_softmax
from muster_workloads.trainer.layers import Arithmetic, Norm, Turns, rotary_turns
from muster_workloads.trainer.mesh import Mesh
from muster_workloads.trainer.shape import Shape
from muster_workloads.trainer.vocabulary import embed, head_loss


class PipelineStage(nn.Module):
    """Its parameters have the names that they have in the whole model. build.py adds the blocks."""

    def __init__(
        self,
        shape: Shape,
        mesh: Mesh,
        context: ContextParallel,
        arguments: argparse.Namespace,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self._mesh, self._context, self._arguments, self._dtype = mesh, context, arguments, dtype
        self._mask = Mask(window=arguments.window)
        self.micro_batches = arguments.global_batch // (arguments.dp * arguments.micro_batch)
        positions = context.positions(shape.seq)
        self._positions = positions.to(mesh.device)
        self.turns: Turns = (None, None)
        if shape.llama:
            self.turns = rotary_turns(positions, shape.head_size, mesh.device)
        compiled = context.compiled
        self.arithmetic = Arithmetic(dtype, compiled, arguments.keep is not None)
        self._softmax = compiled_softmax() if compiled else None
        only_causal = not (arguments.documents or arguments.window)
        plain = only_causal and context.size == 1 and not arguments.keep
        self._torch_attends = plain and self._torch_is_fastest(shape)

        def table(rows: int, wanted: bool) -> nn.Parameter | None:
            size = (rows, shape.hidden)
            return nn.Parameter(torch.empty(size, device=mesh.device)) if wanted else None

        # A GPT's last stage has a copy of the embedding, as its head.
        self.tokens = table(shape.vocab, mesh.first or (mesh.last and not shape.llama))
        self.positions = table(shape.seq, mesh.first and not shape.llama)
        self.blocks = nn.ModuleDict()
        self.norm = Norm(shape, self.arithmetic).to(mesh.device) if mesh.last else None
        self.head = table(shape.vocab, mesh.last and shape.llama)

    def with_mask(
        self, _: nn.Module, inputs: tuple[Any, ...], named: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The first hook before `forward`: it turns `documents` into `mask`. FSDP's hook would send
        the ids to the device, and the host would wait to get them back."""
        others = dict(named)
        ids = others.pop("documents", None)
        mask = self._mask if ids is None else Mask(True, self._arguments.window, ids)
        return inputs, others | {"mask": mask}

    def forward(self, x: Tensor, targets: Tensor, mask: Mask) -> Tensor:
        """From tokens, or from the stage before. The last stage gives its micro-batch's part of
        the mean loss."""
        given = self._arguments
        ours = functools.partial(self._context.attention, mask=mask)
        attend = None if self._torch_attends else ours
        if self._mesh.first and self.tokens is not None:
            x = embed(self.tokens, x)
            x = x if self.positions is None else x + embed(self.positions, self._positions)
            x = x.to(self._dtype)
        for block in self.blocks.values():
            plain = given.keep is None
            x = block(x, attend) if plain else checkpoint(block, x, attend, keep=given.keep)
        if self.norm is None:
            return x
        table = self.arithmetic.cast(self.tokens if self.head is None else self.head)
        chunk = None if given.no_fused_loss else given.loss_chunk
        loss = head_loss(table, self.norm(x), targets, chunk, self._softmax)
        return torch.div(loss.view(1), self.micro_batches)  # pipelining takes no view

    def _torch_is_fastest(self, shape: Shape) -> bool:
        """Its own attention goes into a block's graph. We have kernels only for CPUs and GPUs."""
        mesh, rows = self._mesh, self._arguments.micro_batch
        if mesh.device.type not in ("cpu", "cuda"):
            return True
        sizes = ((rows, n // mesh.tp, shape.seq) for n in (shape.heads, shape.kv_heads))
        q, k = (
            torch.empty(*n, shape.head_size, dtype=self._dtype, device=mesh.device) for n in sizes
        )
        return torch_agrees(q, k)
