"""Which RDMA ports carry the training traffic. Pure."""

from __future__ import annotations

import ipaddress
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from muster.fleet.node import Address
from muster.network.fabric import Fabric, Port


@dataclass
class Choice:
    """One node's ports."""

    ports: list[Port]
    left_out: dict[str, str] = field(default_factory=dict)  # why, by the port's name

    def keep(self, wanted: Callable[[Port], object], otherwise: Callable[[Port], str]) -> None:
        self.left_out.update({p.name: otherwise(p) for p in self.ports if not wanted(p)})
        self.ports = [port for port in self.ports if port.name not in self.left_out]


def choose_adapters(
    fabrics: Sequence[Fabric], addresses: Sequence[Sequence[Address]]
) -> list[Choice]:
    """A Choice for each node. All get the same link layer, since NCCL cannot mix two."""
    choices = [Choice(fabric.verbs_ports) for fabric in fabrics]
    for choice in choices:
        choice.keep(lambda port: port.active, describe_state)
        choice.keep(_has_address, lambda port: "its interface has no IP address")
    kind = _fleets_link_layer(choices)
    for choice, fabric, own in zip(choices, fabrics, addresses, strict=True):
        choice.keep(lambda port: port.kind == kind, lambda port: f"{port.kind}, not {kind}")
        if choice.ports:
            _keep_main_rate(choice)
            _keep_near(choice, fabric)
            _keep_main_subnet(choice, own)
    return choices


def describe_state(port: Port) -> str:
    return f"{port.state.lower()} ({port.physical})" if port.state else "its state cannot be read"


def _has_address(port: Port) -> bool:
    types_known = any(gid.kind for gid in port.gids)
    return port.kind != "RoCE" or not types_known or port.routable_gid is not None


def _fleets_link_layer(choices: Sequence[Choice]) -> str:
    """The one with the most bandwidth in all."""
    totals: dict[str, float] = {}
    for choice in choices:
        for port in choice.ports:
            totals[port.kind] = totals.get(port.kind, 0) + port.gbit_s
    return max(totals, key=lambda kind: (totals[kind], kind == "InfiniBand"), default="")


def _keep_main_rate(choice: Choice) -> None:
    counts = Counter(port.gbit_s for port in choice.ports)
    main = max(counts, key=lambda rate: (rate * counts[rate], rate))
    choice.keep(lambda p: p.gbit_s == main, lambda p: f"{p.gbit_s:g} Gb/s, not {main:g}")


def _keep_near(choice: Choice, fabric: Fabric) -> None:
    """Training adapters share a PCIe switch with a GPU, or at least its CPU, where any do."""
    roots = {gpu.place.bridges[0] for gpu in fabric.gpus if gpu.place.bridges}
    numa = {gpu.place.numa for gpu in fabric.gpus} - {None}
    tests: dict[str, Callable[[Port], bool]] = {
        "far from every GPU: on no GPU's PCIe switch": lambda p: bool(roots & {*p.place.bridges}),
        "far from every GPU: on another CPU": lambda p: p.place.numa in numa,
    }
    for reason, near in tests.items():
        if 2 * sum(map(near, choice.ports)) >= len(choice.ports):
            choice.keep(near, lambda port, reason=reason: reason)  # type: ignore[misc]


def _keep_main_subnet(choice: Choice, addresses: Sequence[Address]) -> None:
    """Where each rail has a subnet of its own, none has most of the ports, and all stay."""
    subnets = {port.name: _subnet(port, addresses) for port in choice.ports}
    ((main, size),) = Counter(subnets.values()).most_common(1)
    if 2 * size > len(subnets):
        choice.keep(
            lambda port: subnets[port.name] == main,
            lambda port: f"on the subnet {subnets[port.name]}, not {main}",
        )


def _subnet(port: Port, addresses: Sequence[Address]) -> str:
    if port.kind != "RoCE":
        # Separate InfiniBand fabrics often keep the default prefix, but each has its own manager.
        prefix = port.gids[0].gid[:19] if port.gids else "?"
        return f"{prefix} of manager {port.manager}" if port.manager else prefix
    gid = port.routable_gid
    for entry in addresses:
        if gid and ipaddress.ip_address(entry.address) == gid.address:
            return str(ipaddress.ip_network((entry.address, entry.prefix), strict=False))
    return port.name  # not known, so like no other
