"""Asking an attempt's nodes for all that its Job depends on."""

from __future__ import annotations

import secrets
from collections.abc import Sequence

from muster.agent.probes import net
from muster.core.container import APPTAINERS, ENGINES
from muster.core.errors import HostError
from muster.core.hostlist import fold
from muster.core.manifest import Run
from muster.core.nodes import at_home
from muster.core.record import RunRecord
from muster.engine.context import Context
from muster.engine.images import settle_image
from muster.engine.provenance import Provenance
from muster.engine.storage import Layout, plan_layout
from muster.fleet.fleet import on_all
from muster.fleet.node import Node
from muster.launch.containers.probe import probe_runtime
from muster.launch.sites import Engine, NodeContext, Placement
from muster.network.plan import NetworkPlan
from muster.transfer.relay.payload import TransferContext


async def place(
    context: Context,
    record: RunRecord,
    nodes: Sequence[Node],
    network: NetworkPlan,
    provenance: Provenance,
) -> tuple[Run, Layout, Placement]:
    """For the record's last attempt. The run is as the nodes get it, with its code and its image
    brought to them. Raises HostError."""
    attempt, cluster = record.attempts[-1].number, context.manifest.clusters[record.run.cluster]
    sharing = await context.storage.sharing(nodes)
    layout = plan_layout(record, attempt, cluster, context.store, sharing)
    await context.storage.send_workloads(nodes, layout.workloads)
    setting = TransferContext(cluster.network, context.observer.note)
    run = await provenance.place_code(layout, setting)
    ids = await settle_image(run, nodes, setting, context.own_images) if run.container else []
    if ids and record.image_id not in (None, ids[0]) and not record.trained:
        warning = "The image changed, and the run went on from what it had saved before that."
        record.attempts[-1].warnings.append(warning)
    if not record.trained:
        record.image_id = ids[0] if ids else None
        record.own_image_id = context.own_images.id_of(run.container) if run.container else None
    engines = await _engines(run, nodes)
    bare = [n.name for n, e in zip(nodes, engines, strict=True) if e and not e.has_workdir]
    if bare and run.container and run.container.image and not run.container.workdir:
        context.note_once(
            f"{run.workdir} is not on {fold(bare)}, so the job has only the image's files there. "
            "To send the folder along, set `sync: true`."
        )
    sites = tuple(
        NodeContext(
            host=node.host,
            run_dir=at_home(layout.run_dir, node.facts.home),
            attempt_dir=at_home(layout.attempt_dir, node.facts.home),
            workloads=at_home(layout.workloads, node.facts.home),
            network=variables,
            bash=node.facts.bash,
            address=_address(node, variables),
            home=node.facts.home,
            engine=engine,
        )
        for node, variables, engine in zip(nodes, network.variables, engines, strict=True)
    )
    port = str(await nodes[0].call(net.free_port))
    return (
        run,
        layout,
        Placement(
            sites,
            network.address,
            port,
            attempt,
            cluster.network.declared,
            allocation=nodes[0].allocation,
            image_id=record.image_id if len(set(ids)) == 1 else None,
            token=secrets.token_hex(6),
        ),
    )


async def _engines(run: Run, nodes: Sequence[Node]) -> Sequence[Engine | None]:
    if not run.container:
        return [None] * len(nodes)
    engines = await on_all(probe_runtime(n, run) for n in nodes)
    # An engine's container can stand beside the other engine's, but Slurm's step is one for all.
    for node, engine in zip(nodes, engines, strict=True):
        pair = {engine.runtime, engines[0].runtime}
        if len(pair) > 1 and pair not in (set(ENGINES), set(APPTAINERS)):
            problem = f"has {engine.runtime} where {nodes[0].name} has {engines[0].runtime}"
            raise HostError(node.name, problem, "Set `container.runtime`.", "environment")
    return engines


def _address(node: Node, variables: dict[str, str]) -> str:
    """The node's own address on the network that the job uses; IPv4 if it has both."""
    interface = variables.get("GLOO_SOCKET_IFNAME")
    found = [entry.address for entry in node.facts.addresses if entry.interface == interface]
    return node.host.address or min(found, key=lambda address: ":" in address, default="")
