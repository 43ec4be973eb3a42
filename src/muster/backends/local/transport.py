"""Nodes that are processes on this machine."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from muster.agent.probes import facts
from muster.core.cluster import Host
from muster.fleet import bundle
from muster.fleet.node import Node
from muster.fleet.transport import NoHello, start_agent


class LocalTransport:
    def __init__(self, hosts: Sequence[Host]) -> None:
        self._names = [host.name for host in hosts if host.local]

    async def open(self, host: Host) -> Node:
        env = dict(os.environ)
        if len(self._names) > 1:
            env.update(self._share_of_devices(self._names.index(host.name)))
        try:
            return await start_agent(host, bundle.command(sys.executable), 60, env)
        except NoHello as silence:
            raise silence.on_node(host.name) from None

    def _share_of_devices(self, index: int) -> dict[str, str]:
        """NCCL refuses two ranks on one device. With too few to go round, all use the CPU."""
        vendor, devices = facts.accelerators()
        if not vendor:
            return {}
        each = len(devices) // len(self._names)
        if vendor == "amd":  # HIP counts within ROCR's devices
            within = facts.listed_devices(os.environ.get(facts.ROCR, ""))
            devices = [str(within.index(d)) if d in within else d for d in devices]
        share = devices[index * each : (index + 1) * each]
        return {facts.VISIBLE_DEVICES[vendor][0]: ",".join(share) or "-1"}


def local_accelerators(hosts: Sequence[Host]) -> int:
    """How many accelerators each of these local nodes gets."""
    return len(facts.accelerators()[1]) // len(hosts)
