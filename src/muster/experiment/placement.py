"""Asking an attempt's nodes for all that its Job depends on."""

from __future__ import annotations

from collections.abc import Sequence

from muster.core.record import RunRecord
from muster.experiment.context import Context
from muster.experiment.storage import Layout, at_home, plan_layout
from muster.fleet.node import Node
from muster.launch.build import Placement, Site
from muster.network.plan import NetworkPlan


async def place(
    context: Context, record: RunRecord, nodes: Sequence[Node], network: NetworkPlan
) -> tuple[Layout, Placement]:
    """For the record's last attempt. Raises HostError."""
    attempt, cluster = record.attempts[-1].number, context.manifest.clusters[record.run.cluster]
    sharing = await context.storage.sharing(nodes)
    layout = plan_layout(record, attempt, cluster, context.store, sharing)
    await context.storage.send_workloads(nodes, layout.workloads)
    sites = tuple(
        Site(
            host=node.host,
            run_dir=at_home(layout.run_dir, node.facts.home),
            attempt_dir=at_home(layout.attempt_dir, node.facts.home),
            workloads=at_home(layout.workloads, node.facts.home),
            network=variables,
            bash=node.facts.bash,
        )
        for node, variables in zip(nodes, network.variables, strict=True)
    )
    port = str(await nodes[0].call("net.free_port"))
    return layout, Placement(sites, network.address, port, attempt, cluster.network.declared)
