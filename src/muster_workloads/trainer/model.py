"""One pipeline stage of the model. With one stage, that is all of it."""

from __future__ import annotations

import argparse
import functools

import torch
from torch import Tensor, nn
from torch.nn import functional

from muster_workloads.attention import ContextParallel, Mask, checkpoint
from muster_workloads.trainer.layers import Norm, Rotary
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
        self._micro_batches = arguments.global_batch // (arguments.dp * arguments.micro_batch)
        positions = context.positions(shape.seq)
        self._positions = positions.to(mesh.device)
        self._rotary = Rotary(positions, shape.head_size, mesh.device) if shape.llama else None

        def table(rows: int, wanted: bool) -> nn.Parameter | None:
            size = (rows, shape.hidden)
            return nn.Parameter(torch.empty(size, device=mesh.device)) if wanted else None

        # A GPT's last stage has a copy of the embedding, as its head.
        self.tokens = table(shape.vocab, mesh.first or (mesh.last and not shape.llama))
        self.positions = table(shape.seq, mesh.first and not shape.llama)
        self.blocks = nn.ModuleDict()
        self.norm = Norm(shape).to(mesh.device) if mesh.last else None
        self.head = table(shape.vocab, mesh.last and shape.llama)

    def forward(self, x: Tensor, targets: Tensor, documents: Tensor | None = None) -> Tensor:
        """From tokens, or from the stage before. The last stage gives its micro-batch's part of
        the mean loss."""
        given = self._arguments
        mask = self._mask if documents is None else Mask(True, given.window, documents)
        attend = functools.partial(self._attend, mask, documents is None and not given.window)
        if self._mesh.first and self.tokens is not None:
            x = embed(self.tokens, x)
            x = x if self.positions is None else x + self.positions[self._positions]
            x = x.to(self._dtype)
        # Under FSDP the weights arrive in the right type. Otherwise they are cast as they are used.
        mixed = self._dtype != torch.float32 and not self._mesh.fsdp
        with torch.autocast(x.device.type, torch.bfloat16, enabled=mixed, cache_enabled=False):
            for block in self.blocks.values():
                plain = given.keep is None
                x = block(x, attend) if plain else checkpoint(block, x, attend, keep=given.keep)
            if self.norm is None:
                return x
            table = self.tokens if self.head is None else self.head
            chunk = None if given.no_fused_loss else given.loss_chunk
            loss = head_loss(table, self.norm(x), targets, chunk)
        return torch.div(loss.view(1), self._micro_batches)  # pipelining takes no view

    def _attend(self, mask: Mask, only_causal: bool, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self._rotary:
            q, k = self._rotary(q), self._rotary(k)
        alone = self._context.size == 1 and not self._arguments.keep
        if alone and only_causal and q.shape == k.shape:  # torch picks the device's best kernel
            return functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self._context.attention(q, k, v, mask)
