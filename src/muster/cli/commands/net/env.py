"""`muster net env`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from muster.cli.hosts import note, note_errors, on_fleet
from muster.cli.options import PATH, host_options, json_option
from muster.cli.output import print_json, print_table
from muster.core.errors import InputError
from muster.core.hostlist import fold

if TYPE_CHECKING:
    from muster.core.manifest import Run
    from muster.fleet.fleet import Fleet
    from muster.fleet.node import Node
    from muster.network.variables import Settings


@click.command("env", short_help="Find each host's network variables.")
@click.argument("file", type=PATH, required=False)
@click.option("--shell", is_flag=True, help="Print an env.sh, for launchers other than Muster.")
@host_options
@json_option
def command(file: Path | None, shell: bool, as_json: bool, **where: Any) -> None:
    """Show the interface and adapters that each host should use, and why.

    `muster run` applies the same by itself. Your own settings win, and are checked against each
    host. An experiment FILE gives its own hosts and `env`.

    \b
    Example:
      muster net env -w 'gpu[01-08]' --shell > env.sh

    Exit status: 0 all is well; 1 a host was not reached, the hosts do not reach each other, or a
    setting of yours cannot work; 2 bad input.
    """
    from muster.cli.subjects import load_targets
    from muster.network.script import env_script

    if shell and as_json:
        raise InputError("both --shell and --json are given. Keep one.")
    target = load_targets(file, where)[0]
    found, failed = on_fleet(target.loaded.cluster, lambda fleet: _find(fleet, target.runs[0]))
    hosts = {node.name: settings for node, settings in found.items()}
    if as_json:
        print_json(
            {
                host: {name: s.value for name, s in settings.items() if s.value is not None}
                for host, settings in hosts.items()
            }
        )
    elif hosts and shell:
        click.echo(env_script(hosts, {node.name: node.facts.hostname for node in found}))
    elif hosts:
        print_table(["variable", "hosts", "value", "why"], _rows(hosts))
    sys.exit(int(failed))


async def _find(fleet: Fleet, run: Run) -> tuple[dict[Node, Settings], bool]:
    """Also says whether something has failed."""
    from muster.core.errors import HostError
    from muster.network.plan import NetworkPlanner
    from muster.network.settings import Setting, misfits

    nodes, errors = await fleet.connect_all()
    failed = note_errors({error.host: error for error in errors})
    network, found = fleet.cluster.network, {}
    if not nodes:
        return {}, True
    planner = NetworkPlanner(network, note)
    try:
        meeting = await planner.meet(nodes)
        explained = await planner.explain(nodes, meeting, run.environment)
    except HostError as error:
        return {}, note_errors({error.host: error})
    if set(meeting.interfaces) == {"lo"} and not nodes[0].host.local:
        note("This is one machine, so loopback serves. Name two to find the network between them.")
    complaints: dict[tuple[str, str], list[str]] = {}
    for node, one in zip(nodes, explained, strict=True):
        own = {n: Setting(s.value, f"set in {s.reason}") for n, s in one.own.items()}
        found[node] = one.detected | own
        for misfit in misfits(one.own, network, node.facts, one.fabric):
            failed |= misfit.fatal
            key = "muster" if misfit.fatal else "Warning", f"{misfit.problem}. {misfit.fix}"
            complaints.setdefault(key, []).append(node.name)
    for (kind, text), names in complaints.items():
        note(f"{kind}: {fold(names)} {text}")
    return found, failed


def _rows(hosts: dict[str, Settings]) -> list[list[str]]:
    alike: dict[str, dict[tuple[str, str], list[str]]] = {}
    for host, settings in hosts.items():
        for name, setting in settings.items():
            value = "(unset)" if setting.value is None else setting.value
            alike.setdefault(name, {}).setdefault((value, setting.reason), []).append(host)
    return [
        [name, fold(names), *choice]
        for name, choices in alike.items()
        for choice, names in choices.items()
    ]
