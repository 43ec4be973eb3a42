"""Asking a node's own tool about its accelerators."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from typing import Any

from muster.agent.probes import host
from muster.core import debug
from muster.fleet.node import Node, Ran
from muster.health.vendors.devices import Gpu, Inventory, Links, Unreadable

_VENDORS = {"nvidia-smi": "nvidia", "amd-smi": "amd", "rocm-smi": "amd", "hl-smi": "gaudi"}
TOOL_OF = {"nvidia": "nvidia-smi", "amd": "amd-smi or rocm-smi", "gaudi": "hl-smi"}


class VendorTool:
    """Its methods raise Unreadable, and HostError."""

    def __init__(
        self,
        node: Node,
        vendor: str,
        paths: Mapping[str, str],
        timeout: float,
        order: Sequence[str],
    ) -> None:
        self._node = node
        self._order = order
        self._modules: dict[str, str] | None = None if order else {}  # by index
        self._paths = paths
        self._timeout = timeout
        # Only the one that is needed is loaded, since `muster run` pays for it.
        self._vendor: Any = importlib.import_module(f"muster.health.vendors.{vendor}")

    @classmethod
    def on(
        cls, node: Node, paths: Mapping[str, str], timeout: float, hip_order: Sequence[str] = ()
    ) -> VendorTool | None:
        """`paths` are the tools that the node has. Without a driver's word, any of them will do."""
        vendors = [_VENDORS[tool] for tool in paths]
        vendor = node.facts.vendor or next(iter(vendors), "")
        return cls(node, vendor, paths, timeout, hip_order) if vendor in vendors else None

    async def inventory(self) -> Inventory:
        found: Inventory = await self._vendor.inventory(self._run)
        self._modules = _hip_numbers(found.gpus, self._order)
        self._renumber(found.gpus)
        holders = [*found.holders, *(holder for gpu in found.gpus for holder in gpu.holders)]
        if holders:
            users = await self._node.call(host.owners, pids=[holder.pid for holder in holders])
            for holder in holders:
                holder.user = users.get(str(holder.pid))
        return found

    async def links(self, found: Inventory) -> dict[str, Links]:
        links: dict[str, Links] = await self._vendor.links(self._run, found)
        return links

    async def sample(self) -> list[Gpu]:
        if self._modules is None:  # a sample does not say which GPU is where
            with debug.suppress(Unreadable):
                await self.inventory()
        gpus: list[Gpu] = await self._vendor.sample(self._run)
        self._renumber(gpus)
        return gpus

    def _renumber(self, gpus: Sequence[Gpu]) -> None:
        for gpu in gpus:
            gpu.module = (self._modules or {}).get(gpu.index, gpu.module)

    async def _run(self, tool: str, *arguments: str) -> Ran:
        if tool not in self._paths:
            return Ran(127, "", f"{tool} is not installed")
        return await self._node.run([self._paths[tool], *arguments], self._timeout, cwd="/")


def _hip_numbers(gpus: Sequence[Gpu], order: Sequence[str]) -> dict[str, str]:
    """AMD's tools number the GPUs in another order than HIP, which also leaves out those that a
    Slurm job was not given. The partitions of one GPU cannot be told apart by their address."""
    buses = {gpu.bus for gpu in gpus}
    if not order or len(buses) < len(gpus) or len(buses.intersection(order)) < len(order):
        return {}
    return {gpu.index: str(order.index(gpu.bus)) if gpu.bus in order else "none" for gpu in gpus}
