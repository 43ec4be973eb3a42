"""Asking nodes for all that a Job on them depends on."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence

from muster.agent.probes import affinity, net
from muster.core.codec import from_plain
from muster.core.container import APPTAINERS, ENGINES
from muster.core.errors import HostError
from muster.core.manifest import Run
from muster.core.nodes import at_home
from muster.fleet.fleet import on_all
from muster.fleet.node import Node
from muster.launch.binding import wants_binding
from muster.launch.containers.probe import probe_runtime
from muster.launch.devices import Share
from muster.launch.layout import service_nodes, with_addresses
from muster.launch.placement import NodeContext, Placement, RuntimeFacts, Topology
from muster.network.plan import NetworkPlan


async def place_on(
    nodes: Sequence[Node],
    run: Run,
    run_dir: str,
    attempt_dir: str,
    workloads: str,
    network: NetworkPlan | None = None,
    shares: Mapping[str, Share] = {},
) -> Placement:
    """The paths may begin with `~`. A job on one node needs no `network`. Raises HostError."""
    engines = await _engines(run, nodes)
    topologies = await on_all(_topology(run, node, node.name in shares) for node in nodes)
    all_defaults = network.defaults if network else [{}] * len(nodes)
    interfaces = network.interfaces if network else [None] * len(nodes)
    contexts = tuple(
        NodeContext(
            host=node.host,
            run_dir=at_home(run_dir, node.facts.home),
            attempt_dir=at_home(attempt_dir, node.facts.home),
            workloads=at_home(workloads, node.facts.home),
            defaults=defaults,
            bash=node.facts.bash,
            address=_address(node, interface),
            home=node.facts.home,
            engine=engine,
            topology=topology,
            vendor=node.facts.vendor,
            share=shares.get(node.name),
        )
        for node, defaults, interface, engine, topology in zip(
            nodes, all_defaults, interfaces, engines, topologies, strict=True
        )
    )
    address = network.address if network else "127.0.0.1"
    port = await nodes[0].call(net.free_port)
    allocation, token = nodes[0].allocation, os.urandom(6).hex()
    placement = Placement(
        contexts,
        address,
        str(port),
        allocation=allocation,
        token=token,
        password=os.urandom(32).hex(),
    )
    if not network:
        return placement
    ports = [port, await nodes[0].call(net.free_port, [port])]
    placement = dataclasses.replace(placement, jax_port=str(ports[1]))
    for _, numbers in service_nodes(run):
        ports.append(await nodes[numbers[0]].call(net.free_port, ports[:]))
    return with_addresses(run, placement, [str(one) for one in ports[2:]])


async def _engines(run: Run, nodes: Sequence[Node]) -> Sequence[RuntimeFacts | None]:
    if not run.container:
        return [None] * len(nodes)
    engines = await on_all(probe_runtime(n, run) for n in nodes)
    # Docker's container can stand beside Podman's, but a RankStarter starts one kind for all.
    for node, engine in zip(nodes, engines, strict=True):
        pair = {engine.runtime, engines[0].runtime}
        if len(pair) > 1 and pair not in (set(ENGINES), set(APPTAINERS)):
            problem = f"has {engine.runtime} where {nodes[0].name} has {engines[0].runtime}"
            raise HostError(node.name, problem, "Set `container.runtime`.", "environment")
    return engines


async def _topology(run: Run, node: Node, shares: bool) -> Topology | None:
    if not (node.facts.vendor and wants_binding(run, shares)):
        return None
    return from_plain(Topology, await node.call(affinity.survey, node.facts.vendor))


def _address(node: Node, interface: str | None) -> str:
    """The node's own address on the network that the job uses; IPv4 if it has both."""
    found = [entry.address for entry in node.facts.addresses if entry.interface == interface]
    return node.host.address or min(found, key=lambda address: ":" in address, default="")
