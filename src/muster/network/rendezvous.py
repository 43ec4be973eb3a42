"""An address of the first node that the others really reach, and each node's interface to it.

Names are never used: an ssh alias means nothing on the nodes, and a node's own name often resolves
to loopback there.
"""

from __future__ import annotations

import ipaddress
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from muster.core.cluster import Network
from muster.core.errors import HostError
from muster.fleet.fleet import on_all
from muster.fleet.node import Address, Facts, Node

_PROBE_TIMEOUT = 5.0
_VIRTUAL = re.compile(r"docker|br-|virbr|veth|cni|flannel|cali|podman|lxc|lxd|tun|tailscale|wg|usb")
_Probe = dict[str, dict[str, str]]


@dataclass(frozen=True)
class Rendezvous:
    address: str
    interfaces: tuple[str | None, ...]  # for each node


async def find_rendezvous(nodes: Sequence[Node], network: Network) -> Rendezvous:
    """Raises HostError where some node cannot reach the first."""
    master = nodes[0]
    for node in nodes:
        _check_interface(node, network.interface)
    named = master.host.address or network.interface
    if not named and all(_same_machine(node.facts, master.facts) for node in nodes):
        return Rendezvous("127.0.0.1", ("lo",) * len(nodes))
    targets = candidates(nodes, network)
    token = os.urandom(12).hex()
    port = await master.call("net.listen", token=token)
    others = nodes[1:]
    try:
        probes: list[_Probe] = await on_all(
            node.call("net.reach", targets=targets, port=port, token=token, timeout=_PROBE_TIMEOUT)
            for node in others
        )
    finally:
        if not master.lost:
            await master.call("net.stop_listening", token=token)
    target = next((t for t in targets if all("source" in probe[t] for probe in probes)), None)
    if target is None:
        raise _unreachable(master, others, probes)
    address = probes[0][target]["peer"] if probes else target
    sources = [address, *(probe[target]["source"] for probe in probes)]
    interfaces = [
        network.interface or _holder(node.facts, node.host.address, source, node.facts.ssh_address)
        for node, source in zip(nodes, sources, strict=True)
    ]
    return Rendezvous(address, tuple(interfaces))


def candidates(nodes: Sequence[Node], network: Network) -> list[str]:
    """The first node's addresses that might do, the best first."""
    master = nodes[0]
    if master.host.address:
        return [master.host.address]
    # An address that another machine has as well, as docker0's, cannot lead here from there.
    elsewhere = {
        entry.address
        for node in nodes
        if not _same_machine(node.facts, master.facts)
        for entry in node.facts.addresses
    }
    entries = [
        entry
        for entry in master.facts.addresses
        if entry.address not in elsewhere and network.interface in (None, entry.interface)
    ]

    def preference(entry: Address) -> tuple[bool, bool, int, bool, bool]:
        subnet = ipaddress.ip_network((entry.address, entry.prefix), strict=False)
        on_link = all(
            any(ipaddress.ip_address(other.address) in subnet for other in node.facts.addresses)
            for node in nodes
        )
        virtual = bool(_VIRTUAL.match(entry.interface)) or subnet.is_loopback
        came_in = entry.address == master.facts.ssh_address
        return virtual, not on_link, -entry.mbit_s, subnet.version == 6, not came_in

    return [entry.address for entry in sorted(entries, key=preference)]


def _same_machine(one: Facts, other: Facts) -> bool:
    return one.hostname == other.hostname and one.addresses == other.addresses


def _holder(facts: Facts, *addresses: str | None) -> str | None:
    """The interface of the first of `addresses` that this node has."""
    interfaces = {entry.address: entry.interface for entry in facts.addresses}
    return next((interfaces[address] for address in addresses if address in interfaces), None)


def _check_interface(node: Node, wanted: str | None) -> None:
    names = list(dict.fromkeys(entry.interface for entry in node.facts.addresses))
    if wanted and wanted not in names:
        problem = f"has no interface {wanted} that is up and has an address"
        advice = f"It has {', '.join(names)}. Correct `network.interface`, or leave it out."
        raise HostError(node.name, problem, advice, "network")


def _unreachable(master: Node, others: Sequence[Node], probes: list[_Probe]) -> HostError:
    advice = "Allow TCP on all ports between the nodes, or give the first host's `address`."
    if not probes or not probes[0]:
        return HostError(
            master.name, "has no address that other nodes could use", advice, "network"
        )
    node, probe = min(
        zip(others, probes, strict=True),
        key=lambda pair: sum("source" in r for r in pair[1].values()),
    )
    tried = ", ".join(f"{target}: {r.get('error', 'others cannot')}" for target, r in probe.items())
    return HostError(node.name, f"cannot connect to {master.name} ({tried})", advice, "network")
