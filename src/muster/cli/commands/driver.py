"""`muster driver`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import click

from muster.cli.hosts import each_node, load_hosts, note, note_errors, on_fleet
from muster.cli.options import host_options, json_option
from muster.cli.views.output import print_json
from muster.core.errors import HostError, MusterError
from muster.core.hostlist import by_value, fold
from muster.core.text import count

if TYPE_CHECKING:
    from muster.core.cluster import Host
    from muster.fleet.fleet import Fleet
    from muster.hosts.driver import Reload


@click.group("driver", short_help="Reload the accelerators' driver.")
def command() -> None:
    """Work on the accelerators' kernel driver.

    \b
    Example:
      muster driver reload -w gpu03
    """


@command.command("reload", short_help="Unload the driver's modules, and load them again.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
@click.option("--dry-run", is_flag=True, help="Show the modules, and stop.")
@host_options
@json_option
def reload(yes: bool, dry_run: bool, as_json: bool, **where: Any) -> None:
    """Unload the NVIDIA, AMD or Gaudi modules in dependency order, and load them again.

    A host on which a process holds a device is refused. This needs root or sudo.

    \b
    Example:
      muster driver reload -w 'gpu[03-04]' --yes

    Exit status: 0 every host was reloaded, 1 one was not, 2 bad input, 130 interrupted.
    """
    from muster.cli.prompts import confirm, password_asker
    from muster.fleet.fleet import sort_out
    from muster.fleet.tasks import TaskGroup, ready_batches
    from muster.hosts import driver
    from muster.hosts.passwords import Password
    from muster.hosts.root import Root

    cluster = load_hosts(**where, changes=True).cluster
    root = Root(Password(password_asker()))

    async def work(fleet: Fleet) -> dict[str, Reload | HostError]:
        if yes and not dry_run:
            return await each_node(fleet, lambda node: driver.reload(node, root))
        if dry_run:
            return await each_node(fleet, lambda node: driver.survey(node, root))
        results: dict[str, Reload | HostError] = {}
        agreed = False

        async def survey(host: Host) -> tuple[Host, Reload]:
            return host, await driver.survey(await fleet.connect(host), root)

        async def carry_out(hosts: list[Host]) -> None:
            results.update(await each_node(fleet, lambda node: driver.reload(node, root), hosts))

        # A host that answers late gets a question of its own.
        async with TaskGroup() as tasks:
            async for wave in ready_batches(map(survey, cluster.hosts)):
                found, errors = sort_out(wave)
                results.update(errors)
                if not (plans := dict(found)):
                    continue
                for line in _lines({h.name: p for h, p in plans.items()}, "would unload", "load"):
                    note(line)
                note_errors({} if agreed else results)
                try:
                    await confirm(f"Reload the driver on {count(len(plans), 'host')}?")
                except MusterError:
                    if not agreed:
                        raise
                    problem = "answered late, and was not reloaded"
                    results.update({host.name: HostError(host.name, problem) for host in plans})
                else:
                    agreed = True
                    tasks.start(carry_out(list(plans)))
        return {host.name: results[host.name] for host in cluster.hosts}

    results = on_fleet(cluster, work)
    if as_json:
        print_json({"hosts": {name: _plain(r) for name, r in results.items()}, "dry_run": dry_run})
    else:
        verbs = ("would unload", "load") if dry_run else ("unloaded", "loaded")
        for line in _lines(results, *verbs):
            click.echo(line)
    sys.exit(1 if note_errors(results) else 0)


def _lines(results: dict[str, Reload | HostError], unload: str, load: str) -> list[str]:
    alike = by_value((n, plan) for n, plan in results.items() if not isinstance(plan, HostError))
    return [
        f"{fold(names)}: {unload} {', '.join(plan.unload) or 'nothing'} "
        f"and {load} {', '.join(plan.load)}"
        for plan, names in alike.items()
    ]


def _plain(plan: Reload | HostError) -> dict[str, Any]:
    if isinstance(plan, HostError):
        return {"vendor": None, "unload": [], "load": [], "error": str(plan)}
    return {"vendor": plan.vendor, "unload": plan.unload, "load": plan.load, "error": None}
