"""Each node's place on the network that a job would use."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from muster.core import debug
from muster.core.cluster import Network
from muster.core.environment import Environment
from muster.core.errors import HostError
from muster.core.manifest import Run
from muster.fleet.node import Address, Node
from muster.network.plan import NetworkPlanner
from muster.network.rendezvous import candidates
from muster.network.settings import in_force, nccl_matches, own_settings

_PROBE_RUN = Run(id="", command="", workdir="~", launcher="node")


@dataclass(frozen=True)
class Endpoint:
    node: Node
    own: Address
    variables: dict[str, str]  # for the collective libraries
    address: str  # where the others reach it, which behind NAT is not its own


async def find_endpoints(
    nodes: Sequence[Node], network: Network, declared: Environment
) -> tuple[list[Endpoint], list[HostError]]:
    """A pair that cannot connect is a result here, so it does not end the planning."""
    plan = None
    with debug.suppress(HostError):
        plan = await NetworkPlanner(network, lambda message: None).plan(nodes, _PROBE_RUN)
    endpoints, errors = [], []
    for index, node in enumerate(nodes):
        found = plan.interfaces[index] if plan else None
        interface = _users_interface(node, network, declared, found) or found
        own = _own_address(node, nodes[index - 1], network, interface, plan.address if plan else "")
        if own:
            names = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), own.interface)
            variables = names | (plan.variables[index] if plan else {})
            endpoints.append(Endpoint(node, own, variables, node.host.address or own.address))
        else:
            problem = f"has no address on {network.interface or 'any network'}"
            errors.append(HostError(node.name, problem, cause="network"))
    return endpoints, errors


def _users_interface(
    node: Node, network: Network, declared: Environment, found: str | None
) -> str | None:
    """The one to which the user's or the host's own variable sends a job, in place of `found`."""
    library = {"": "GLOO", "gaudi": "HCCL"}.get(node.facts.vendor, "NCCL")
    own = in_force(own_settings([declared], node.host, node.facts), network)
    setting = own.get(f"{library}_SOCKET_IFNAME")
    value = (setting and setting.value) or ""
    names = [entry.interface for entry in node.facts.addresses]
    allowed = nccl_matches("=" * (library == "GLOO") + value, names)
    if found in allowed or (not found and value.startswith("^")):
        return None
    return next(iter(allowed), None)


def _own_address(
    node: Node, neighbour: Node, network: Network, interface: str | None, first: str
) -> Address | None:
    ranked = candidates([node, neighbour], network)
    interface = interface or network.interface

    def distance(entry: Address) -> tuple[bool, bool, int]:
        other_family = bool(first) and (":" in entry.address) != (":" in first)
        rank = ranked.index(entry.address) if entry.address in ranked else len(ranked)
        came_in = entry.address == node.facts.ssh_address
        return entry.address not in (first, node.host.address), other_family, 2 * rank - came_in

    entries = (entry for entry in node.facts.addresses if interface in (None, entry.interface))
    return min(entries, key=distance, default=None)
