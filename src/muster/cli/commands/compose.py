"""`muster compose`."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from muster.cli.hosts import on_fleet
from muster.cli.images import Hosts
from muster.cli.options import PATH, host_options, json_option
from muster.cli.views.output import print_table
from muster.cli.views.transfers import finalize, node_path, transfer_view
from muster.core.errors import HostError

if TYPE_CHECKING:
    from muster.hosts.compose import Service

_ACTIONS = ("build", "up", "down", "restart", "ps")


@click.command("compose", short_help="Run a Compose project on every host.")
@click.argument("action", type=click.Choice(_ACTIONS))
@click.argument("more", metavar="[SERVICE]... [-- FLAG...]", nargs=-1)
@click.option(
    "-f", "--file", type=PATH, metavar="FILE", multiple=True, help="[default: compose.yaml]"
)
@click.option("--dest", metavar="DIR", help="The project's folder on the hosts.")
@click.option("--all", "everything", is_flag=True, help="Also copy what git ignores.")
@click.option("--force", is_flag=True, help="Change the folder even if a job is running in it.")
@click.option("-d", "--detach", is_flag=True, hidden=True, expose_value=False)  # as it always is
@host_options
@json_option
def command(
    action: str,
    more: tuple[str, ...],
    file: tuple[Path, ...],
    dest: str | None,
    everything: bool,
    force: bool,
    as_json: bool,
    **choice: Any,
) -> None:
    """Copy the project's folder to every host, and run Compose there.

    The file may use ${MUSTER_HOST}, ${NODE_RANK}, ${NNODES} and ${MASTER_ADDR}. `up` leaves the
    containers running. What follows `--` goes to Compose.

    \b
    Examples:
      muster compose up -f docker/compose.yaml -w 'gpu[01-08]'
      muster compose build -- --build-arg BASE=pytorch:24.07
    """
    from muster.config.secrets import Concealer
    from muster.hosts.compose import find_project
    from muster.hosts.composing import ComposeRequest, compose
    from muster.transfer.images.build import refuse_secret_arguments

    project, target = find_project(file), node_path(dest) if dest else None
    hosts = Hosts(choice, changes=action != "ps")
    layer = hosts.environment("env", "pass_env", "secrets")
    given = {change.name: change.value for change in layer.env if not change.secret}
    refuse_secret_arguments(more, os.environ | given | hosts.builder.secrets)
    layer = Concealer(hosts.builder.secrets, hosts.builder.named).conceal_env(layer)
    order = ComposeRequest(
        action, more, project, target, everything, force, layer, hosts.builder.secrets
    )
    with transfer_view(hosts.cluster) as setting:
        outcomes = on_fleet(hosts.cluster, lambda fleet: compose(fleet, order, setting))
    if action in ("up", "restart", "ps") and not as_json:
        _print_services({host.name: outcomes[host.name] for host in hosts.cluster.hosts})
    text = {"build": "built", "down": "down"}.get(action)
    finalize(hosts.cluster, outcomes, as_json, (lambda _: text) if text else None, _fields)


def _print_services(outcomes: dict[str, list[Service] | HostError]) -> None:
    rows = []
    for host, services in outcomes.items():
        if isinstance(services, list):
            found = [[host, s.service, s.name, s.state_text, s.image] for s in services]
            rows += found or [[host, "-", "-", "no containers", "-"]]
    if rows:
        print_table(["host", "service", "container", "state", "image"], rows)


def _fields(services: list[Service]) -> dict[str, Any]:
    return {"status": "ok", "containers": [dataclasses.asdict(service) for service in services]}
