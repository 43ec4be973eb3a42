"""This rank's place among pipeline stages, data, context and tensor parallelism.

Tensor-parallel ranks are neighbours, so that they share a node, and stages are furthest apart.
Context-parallel ranks hold the same weights, so for gradients they count as data-parallel.
"""

from __future__ import annotations

import argparse
import functools
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from muster_workloads.releases import torch_since
from muster_workloads.world import World


class Mesh:
    def __init__(self, arguments: argparse.Namespace, world: World) -> None:
        self.tp: int = arguments.tp
        self.pp: int = arguments.pp
        self.data: int = arguments.dp * arguments.cp
        self.fsdp: bool = arguments.fsdp and self.data > 1
        self.bucket_mib = arguments.bucket_mib
        self.device = world.device
        self.stage, within = divmod(world.rank, self.data * self.tp)
        self.replica: int = within // (arguments.cp * self.tp)
        self.first, self.last = self.stage == 0, self.stage == self.pp - 1
        self._check_release()

    def _check_release(self) -> None:
        needs = {
            # Over gloo, 2.8 sums the shards' gradients where it should average them.
            "--fsdp on CPUs": (self.fsdp and self.device.type == "cpu", 9),
            "--fsdp": (self.fsdp, 8),
            "--pp": (self.pp > 1, 8),
            "--tp with data or context parallelism": (self.tp > 1 and self.data > 1, 8),
        }
        for what, (used, minor) in needs.items():
            if used and not torch_since(2, minor):
                raise SystemExit(
                    f"{what} needs PyTorch 2.{minor} or newer, and this is {torch.__version__}."
                )

    @functools.cached_property
    def devices(self) -> DeviceMesh:
        """Making it connects many groups, so plain data parallelism goes without."""
        sizes = {"pp": self.pp, "data": self.data, "shard": 1, "tp": self.tp}
        if self.fsdp or self.tp == 1 or self.data == 1:
            del sizes["shard"]  # only for replicas of tensor-parallel weights; see build.py
        return init_device_mesh(
            self.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes)
        )


def is_distributed(tensor: Tensor) -> bool:
    """Whether it is a DTensor, without the cost of importing that."""
    return hasattr(tensor, "placements")


def local(tensor: Any) -> Tensor:
    part: Tensor = tensor.to_local() if is_distributed(tensor) else tensor
    return part
