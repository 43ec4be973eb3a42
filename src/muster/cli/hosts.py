"""The common start of the commands that work on hosts: which hosts, and a Fleet of them."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import click

from muster.core.errors import HostError, InputError
from muster.core.hostlist import by_value, fold
from muster.core.text import printable

if TYPE_CHECKING:
    from muster.config.cluster import LoadedCluster
    from muster.config.environment import EnvironmentBuilder
    from muster.core.cluster import Cluster, Host
    from muster.fleet.fleet import Fleet
    from muster.fleet.node import Node

T = TypeVar("T")


def note(message: str) -> None:
    """A line of progress, on standard error."""
    click.echo(printable(message), err=True)


def load_hosts(
    hosts: str | None = None,
    hostfile: Path | None = None,
    cluster: Path | None = None,
    exclude: str | None = None,
    *,
    changes: bool = False,
    builder: EnvironmentBuilder | None = None,
) -> LoadedCluster:
    """The cluster that the values of `host_options` choose, with its warnings shown.

    A command that `changes` hosts never falls back to this machine. Give a `builder` to get at
    the secrets in the hosts' `env`.
    """
    from muster.config.cluster import HostChoice, load_cluster
    from muster.config.environment import EnvironmentBuilder

    builder = builder or EnvironmentBuilder()
    loaded = load_cluster(HostChoice(hosts, hostfile, cluster, exclude), builder)
    for warning in builder.warnings:
        note(f"Warning: {warning}")
    if changes and loaded.fallback:
        raise InputError(
            "no hosts are named. Give -w HOSTS, --hostfile FILE or -c FILE, or write a "
            "cluster.yaml with `muster init`. For this machine, say -w localhost."
        )
    return require_hosts(loaded)


def require_hosts(loaded: LoadedCluster) -> LoadedCluster:
    if not loaded.cluster.hosts:
        raise InputError(
            "a Slurm cluster has hosts only inside an allocation. Run this command under "
            "`salloc -N NODES`, or name hosts that you can log in to with -w.",
            str(loaded.files[0]) if loaded.files else "",
        )
    return loaded


def load_plain_hosts(
    hosts: str | None, hostfile: Path | None, cluster: Path | None, exclude: str | None
) -> Cluster:
    """As `load_hosts` with `changes`, for a command that must start fast."""
    from muster.config.hosts import plain_hosts
    from muster.core.cluster import Cluster

    if hosts and not (hostfile or cluster) and (plain := plain_hosts(hosts, exclude)):
        return Cluster(plain)
    return load_hosts(hosts, hostfile, cluster, exclude, changes=True).cluster


def on_fleet(cluster: Cluster, work: Callable[[Fleet], Awaitable[T]]) -> T:
    """Await `work(fleet)`. Ctrl-C cancels it, and the agents are ended either way."""
    from muster.fleet.fleet import Fleet
    from muster.fleet.interrupts import run_interruptibly

    async def with_fleet() -> T:
        async with Fleet(cluster, note=note) as fleet:
            return await work(fleet)

    return run_interruptibly(with_fleet())


async def each_node(
    fleet: Fleet, work: Callable[[Node], Awaitable[T]], hosts: Sequence[Host] | None = None
) -> dict[str, T | HostError]:
    """Await `work(node)` for each host as soon as it answers. The results are by host name."""
    from muster.fleet.fleet import fan_out

    async def on_host(host: Host) -> T:
        return await work(await fleet.connect(host))

    hosts = fleet.cluster.hosts if hosts is None else hosts
    return dict(zip((h.name for h in hosts), await fan_out(map(on_host, hosts)), strict=True))


def note_errors(results: Mapping[str, object]) -> bool:
    """Show the HostErrors among `results`, equal ones together. True if there are any."""
    errors = ((name, one) for name, one in results.items() if isinstance(one, HostError))
    alike = by_value((name, error.account) for name, error in errors)
    for trouble, names in alike.items():
        note(f"muster: {fold(names)} {trouble}")
    return bool(alike)
