"""Filling a stage with weights and splitting them, a block at a time, so that no rank ever holds
the whole model."""

from __future__ import annotations

import argparse
import importlib
import math
import random

import torch
from torch import nn

from muster_workloads.releases import torch_since
from muster_workloads.trainer import wide_sums
from muster_workloads.trainer.layers import Block
from muster_workloads.trainer.mesh import Mesh
from muster_workloads.trainer.model import PipelineStage
from muster_workloads.trainer.passes import OneBucket
from muster_workloads.trainer.shape import Shape


def build(
    stage: PipelineStage, shape: Shape, mesh: Mesh, given: argparse.Namespace, dtype: torch.dtype
) -> nn.Module:
    """Returns what to call: `stage`, or the wrapper that averages its gradients."""
    stored = dtype if given.offload_optimizer else torch.float32  # the host has the exact ones
    _initialize(stage, "", shape, given.seed)
    stage.to(stored)
    if mesh.tp > 1:
        _split_tables(stage, shape, mesh)
    count = shape.layers // mesh.pp
    for number in range(mesh.stage * count, (mesh.stage + 1) * count):
        with mesh.device:
            block = stage.blocks[str(number)] = Block(shape, stage.arithmetic, stage.turns)
        _initialize(block, f"blocks.{number}.", shape, given.seed)
        block.to(stored)
        if mesh.tp > 1:
            _split_block(block, mesh)
        _shard(block, mesh, dtype)
    _shard(stage, mesh, dtype)
    stage.register_forward_pre_hook(stage.with_mask, prepend=True, with_kwargs=True)
    narrow = stored != torch.float32
    # Where FSDP exchanges only after the last pass, it keeps sums in fp32 itself.
    if narrow and (not _uses_fsdp(mesh) or (mesh.fsdp and mesh.pp == 1)):
        wide_sums.over_passes(stage, stage.micro_batches)
    return stage if mesh.data == 1 or _uses_fsdp(mesh) else _replicated(stage, mesh, narrow)


def _replicated(stage: PipelineStage, mesh: Mesh, narrow: bool) -> nn.Module:
    if mesh.pp == 1 and sum(p.nbytes for p in stage.parameters()) <= mesh.bucket_mib * 2**20:
        return OneBucket(stage)
    group = mesh.devices.get_group("data") if mesh.pp > 1 else None
    model = nn.parallel.DistributedDataParallel(
        stage, process_group=group, bucket_cap_mb=mesh.bucket_mib, gradient_as_bucket_view=True
    )
    if narrow:
        model.register_comm_hook(group, wide_sums.over_replicas)
    return model


def _initialize(module: nn.Module, prefix: str, shape: Shape, seed: int) -> None:
    """A weight depends only on the seed and its name, and so not on the layout."""
    for name, parameter in module.named_parameters():
        if parameter.dim() > 1:
            # torch.manual_seed formats a traceback for each kind of device that is not in use.
            reseed = torch.default_generator.manual_seed if parameter.is_cpu else torch.manual_seed
            reseed(random.Random(f"{seed} {prefix}{name}").getrandbits(32))
            # What adds to the residual stream starts smaller, so that depth keeps its scale.
            scale = 1 / math.sqrt(2 * shape.layers) if "_out." in name else 1
            nn.init.normal_(parameter, std=0.02 * scale)
        elif name.endswith("bias"):
            nn.init.zeros_(parameter)


def _split_tables(stage: PipelineStage, shape: Shape, mesh: Mesh) -> None:
    if -(-shape.vocab // mesh.tp) * (mesh.tp - 1) >= shape.vocab:
        enough = -(-shape.vocab // mesh.tp) * mesh.tp
        raise SystemExit(f"--vocab {shape.vocab} leaves a --tp rank no row. Try --vocab {enough}.")
    for name in ("tokens", "head"):
        _split(stage, name, 0, mesh)


def _split_block(block: Block, mesh: Mesh) -> None:
    for module in (block.qkv, block.mlp_in):
        _split(module, "weight", 0, mesh)
        _split(module, "bias", 0, mesh)
    for module in (block.attention_out, block.mlp_out):
        _split(module, "weight", 1, mesh)


def _split(module: nn.Module, name: str, dim: int, mesh: Mesh) -> None:
    tensor = importlib.import_module(f"torch.distributed.{'' if torch_since(2, 5) else '_'}tensor")
    if (whole := getattr(module, name)) is not None:
        split = tensor.distribute_tensor(whole.detach(), mesh.devices["tp"], [tensor.Shard(dim)])
        setattr(module, name, nn.Parameter(split))


def _uses_fsdp(mesh: Mesh) -> bool:
    """DDP takes no DTensor. FSDP with shards of one rank does the same job, and takes them."""
    return mesh.data > 1 and (mesh.fsdp or mesh.tp > 1)


def _shard(module: nn.Module, mesh: Mesh, dtype: torch.dtype) -> None:
    if not _uses_fsdp(mesh):
        return
    from torch.distributed import fsdp

    fsdp.fully_shard(
        module,
        mesh=mesh.devices["data"] if mesh.fsdp else mesh.devices["data", "shard"],
        mp_policy=fsdp.MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False),
    )
