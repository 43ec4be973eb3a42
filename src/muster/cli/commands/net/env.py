"""`muster net env`."""

from __future__ import annotations

import functools
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from muster.cli.options import PATH, host_options, hosts_from, json_option
from muster.cli.views.notes import note, note_errors
from muster.cli.views.output import print_json, print_table
from muster.core.errors import InputError
from muster.core.hostlist import by_value, fold

if TYPE_CHECKING:
    from muster.core.manifest import Run
    from muster.fleet.fleet import Fleet
    from muster.fleet.node import Node
    from muster.network.variables import Settings

    Found = list[tuple[Run, Node, Settings]]


@click.command("env", short_help="Find each host's network variables.")
@click.argument("file", type=PATH, required=False)
@click.option("--shell", is_flag=True, help="Print an env.sh, for launchers other than Muster.")
@host_options
@json_option
def command(file: Path | None, shell: bool, as_json: bool, **where: Any) -> None:
    """Show the interface and adapters that each host should use, and why.

    `muster run` applies the same by itself. Your own settings win, and are checked against each
    host. An experiment FILE gives its own hosts and `env`; where its variants differ, a host gets
    the values of the first, with a warning.

    \b
    Example:
      muster net env -w 'gpu[01-08]' --shell > env.sh

    Exit status: 0 all is well; 1 a host was not reached, the hosts do not reach each other, or a
    setting of yours cannot work; 2 bad input.
    """
    from muster.network.script import env_script

    if shell and as_json:
        raise InputError("both --shell and --json are given. Keep one.")
    chosen = hosts_from(where)
    results = [
        chosen.on_fleet(functools.partial(_find, runs=target.runs), target.loaded.cluster)
        for target in chosen.targets(file)
    ]
    found = [entry for entries, _ in results for entry in entries]
    hosts = _first_of_each(found)
    if as_json:
        print_json(
            {
                host: {name: s.value for name, s in settings.items() if s.value is not None}
                for host, settings in hosts.items()
            }
        )
    elif hosts and shell:
        click.echo(env_script(hosts, {node.name: node.facts.hostname for _, node, _ in found}))
    elif hosts:
        print_table(["variable", "hosts", "value", "why"], _rows(hosts))
    sys.exit(int(any(failed for _, failed in results)))


async def _find(fleet: Fleet, runs: list[Run]) -> tuple[Found, bool]:
    """Also says whether something has failed."""
    from muster.core.errors import HostError
    from muster.network.plan import NetworkPlanner
    from muster.network.settings import Setting, misfits

    nodes, errors = await fleet.connect_all()
    failed = note_errors({error.host: error for error in errors})
    if not nodes:
        return [], True
    network = fleet.cluster.network
    planner = NetworkPlanner(network, functools.cache(note))  # each warning once for all the runs
    try:
        meeting = await planner.meet(nodes)
        explained = [await planner.explain(nodes, meeting, run.environment) for run in runs]
    except HostError as error:
        return [], note_errors({error.host: error})
    if set(meeting.interfaces) == {"lo"} and not nodes[0].host.local:
        note("This is one machine, so loopback serves. Name two to find the network between them.")
    found, complaints = [], []
    for run, ones in zip(runs, explained, strict=True):
        for node, one in zip(nodes, ones, strict=True):
            own = {n: Setting(s.value, f"set in {s.reason}") for n, s in one.own.items()}
            found.append((run, node, one.detected | own))
            misfit = misfits(one.own, network, node.facts, one.fabric)
            complaints += [(node.name, complaint) for complaint in misfit]
    for complaint, names in by_value(dict.fromkeys(complaints)).items():
        failed |= complaint.fatal
        kind = "muster" if complaint.fatal else "Warning"
        note(f"{kind}: {fold(names)} {complaint.problem}. {complaint.fix}")
    return found, failed


def _first_of_each(found: Found) -> dict[str, Settings]:
    """A host can be given only one set, so a variant that would get another is named."""
    hosts: dict[str, Settings] = {}
    others = []
    for run, node, settings in found:
        first = hosts.setdefault(node.name, settings)
        shown, own = ({(n, s.value) for n, s in one.items()} for one in (first, settings))
        if names := sorted({name for name, _ in shown ^ own}):
            others.append((node.name, f"{', '.join(names)} for {run.label}"))
    for what, names in by_value(others).items():
        note(f"Warning: {fold(names)} gets another {what} than is shown here.")
    return hosts


def _rows(hosts: dict[str, Settings]) -> list[list[str]]:
    rows = []
    for name in dict.fromkeys(name for settings in hosts.values() for name in settings):
        alike = by_value((host, own[name]) for host, own in hosts.items() if name in own)
        for setting, names in alike.items():
            value = "(unset)" if setting.value is None else setting.value
            rows.append([name, fold(names), value, setting.reason])
    return rows
