"""Asking a node's own tool about its accelerators."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import Any

from muster.fleet.node import Node, Ran
from muster.health.vendors.devices import Gpu, Inventory, Links

_VENDORS = {"nvidia-smi": "nvidia", "amd-smi": "amd", "rocm-smi": "amd", "hl-smi": "gaudi"}
TOOL_OF = {"nvidia": "nvidia-smi", "amd": "amd-smi or rocm-smi", "gaudi": "hl-smi"}


class VendorTool:
    """Its methods raise Unreadable, and HostError."""

    def __init__(self, node: Node, vendor: str, paths: Mapping[str, str], timeout: float) -> None:
        self._node = node
        self._paths = paths
        self._timeout = timeout
        # Only the one that is needed is loaded, since `muster run` pays for it.
        self._vendor: Any = importlib.import_module(f"muster.health.vendors.{vendor}")

    @classmethod
    def on(cls, node: Node, paths: Mapping[str, str], timeout: float) -> VendorTool | None:
        """`paths` are the tools that the node has. Without a driver's word, any of them will do."""
        vendors = [_VENDORS[tool] for tool in paths]
        vendor = node.facts.vendor or next(iter(vendors), "")
        return cls(node, vendor, paths, timeout) if vendor in vendors else None

    async def inventory(self) -> Inventory:
        found: Inventory = await self._vendor.inventory(self._run)
        holders = [*found.holders, *(holder for gpu in found.gpus for holder in gpu.holders)]
        if holders:
            users = await self._node.call("host.owners", pids=[holder.pid for holder in holders])
            for holder in holders:
                holder.user = users.get(str(holder.pid))
        return found

    async def links(self, found: Inventory) -> dict[str, Links]:
        links: dict[str, Links] = await self._vendor.links(self._run, found)
        return links

    async def sample(self) -> list[Gpu]:
        gpus: list[Gpu] = await self._vendor.sample(self._run)
        return gpus

    async def _run(self, tool: str, *arguments: str) -> Ran:
        if tool not in self._paths:
            return Ran(127, "", f"{tool} is not installed")
        return await self._node.run([self._paths[tool], *arguments], self._timeout, cwd="/")
