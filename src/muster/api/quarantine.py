"""`muster nodes --history`, `--quarantine` and `--release`, and how other commands heed them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from muster import backends
from muster.api.arguments import Names, StrPath, listed
from muster.api.hosts import HostFlags, Hosts, host_choice
from muster.backends.scheduler import NoAnswer, Scheduler
from muster.config.cluster import LoadedCluster, load_cluster
from muster.config.hosts import names_in, parse_hosts
from muster.core import debug
from muster.core.cluster import Cluster
from muster.core.errors import InputError, MusterError, suggest
from muster.health.history import History, HostEvent, any_quarantine, local_time
from muster.store.files import Store

if TYPE_CHECKING:
    from typing_extensions import Unpack

Note = Callable[[str], None]
ExperimentFile = StrPath | Mapping[str, Any] | None


@dataclass(frozen=True)
class HostRecord:
    quarantine: HostEvent | None
    events: list[HostEvent]  # the oldest first
    command: str | None = None  # with which an administrator does the same for all users


def with_quarantine(loaded: LoadedCluster, note: Note) -> LoadedCluster:
    """Its cluster knows its site, and which hosts are in quarantine."""
    try:
        cluster = _at_its_site(loaded)
    except NoAnswer as error:
        if any_quarantine():
            note(f"Warning: the cluster does not tell its name, so no quarantine applies: {error}")
        return loaded
    names = {host.name for host in cluster.hosts}
    reasons = {
        name: f"{event.message.rstrip('.')} (since {local_time(event.time)})"
        for name, event in History(cluster).quarantined().items()
        if name in names or not _lists_hosts(cluster)
    }
    return replace(loaded, cluster=replace(cluster, quarantined=reasons))


def for_runs(loaded: LoadedCluster, note: Note, store: Store) -> LoadedCluster:
    """With the hosts in quarantine kept away."""
    loaded = with_quarantine(loaded, note)
    cluster = loaded.cluster
    for name, why in cluster.quarantined.items():
        note(f"{name} is in quarantine, and is left out: {why}.")
    if not _lists_hosts(cluster):
        nodes = _may_be_nodes(cluster, cluster.quarantined)
        return replace(loaded, cluster=backends.named(cluster.backend).excluding(cluster, nodes))
    # A run that had all hosts must not turn into a smaller one, which would start from nothing.
    usable = len(cluster.hosts) - len(cluster.quarantined)
    earlier = store.load_manifest() if cluster.quarantined else None
    if earlier and any(run.all_nodes + earlier.spares > usable for run in earlier.runs):
        return loaded
    return replace(loaded, unusable=len(cluster.quarantined))


def history(
    names: Names, file: ExperimentFile = None, **where: Unpack[HostFlags]
) -> dict[str, HostRecord]:
    """What is known of these hosts. It asks none of them."""
    return {
        name: HostRecord(known.quarantined().get(name), known.events(name))
        for name, _, known in _find(names, "--history", file, where)
    }


def quarantine(
    names: Names, why: str, file: ExperimentFile = None, **where: Unpack[HostFlags]
) -> dict[str, HostRecord]:
    """Keep these hosts out of this user's later runs."""
    if not (why := " ".join(why.split())):
        raise InputError("give the reason, as in --why 'fan 3 is broken'.", "--quarantine")
    records, found = {}, list(_find(names, "--quarantine", file, where))
    for name, owner, _ in found:
        if not _may_be_nodes(owner, [name]):
            raise InputError(f'the cluster has no node "{name}".', "--quarantine")
    for name, owner, known in found:
        try:
            known.quarantine(name, why)
        except OSError as error:
            raise MusterError(f"cannot write {error.filename}: {error.strerror}.") from None
        drain = backends.named(owner.backend).drain_command(owner, name, why)
        records[name] = HostRecord(known.quarantined().get(name), known.events(name), drain)
    return records


def release(
    names: Names, file: ExperimentFile = None, **where: Unpack[HostFlags]
) -> dict[str, HostRecord]:
    """Let later runs use these hosts again."""
    records, note = {}, Hosts(where).observer.note
    for name, owner, known in list(_find(names, "--release", file, where)):
        try:
            if not known.release(name, "by hand"):
                note(f"{name} was not in quarantine.")
        except OSError as error:
            raise MusterError(f"cannot write {error.filename}: {error.strerror}.") from None
        resume = backends.named(owner.backend).resume_command(owner, name)
        records[name] = HostRecord(None, known.events(name), resume)
    return records


def _lists_hosts(cluster: Cluster) -> bool:
    return not (cluster.submits or backends.allocation_of(cluster).on_demand)


def _at_its_site(loaded: LoadedCluster) -> Cluster:
    owner = loaded.owner
    return replace(loaded.cluster, site=backends.named(owner.backend).site(owner))


def _find(
    names: Names, flag: str, file: ExperimentFile, where: HostFlags
) -> Iterator[tuple[str, Cluster, History]]:
    """Each name, the cluster that hands that host out, and its history."""
    from muster.config.experiment import Experiment

    text, choice, builder = ",".join(listed(names)), host_choice(where), Hosts(where).builder
    if not (wanted := names_in(text, flag)):
        raise InputError("name a host.", flag)
    clusters = (
        [load_cluster(choice, builder)] if file is None else Experiment(file, choice).clusters
    )
    for name in wanted:
        own = [one for one in clusters if any(name == host.name for host in one.cluster.hosts)]
        if not own:
            parse_hosts(name, flag)
            own = [one for one in clusters if not _lists_hosts(one.owner)]
        if not own and clusters[0].fallback:  # as -w would reach it
            own = [load_cluster(replace(choice, hosts=name), builder)]
        if not own and flag != "--quarantine":  # it may have left the cluster file since
            own = [one for one in clusters if History(_at_its_site(one)).events(name)]
        if not own:
            hint = suggest(name, [host.name for host in clusters[0].cluster.hosts[:20]])
            raise InputError(f'"{name}" is none of the hosts. {hint}', flag)
        yield name, own[0].owner, History(_at_its_site(own[0]))


def _may_be_nodes(owner: Cluster, names: Iterable[str]) -> list[str]:
    """A scheduler may refuse every job that excludes a node which it does not know."""
    scheduler = backends.scheduler_of(owner)
    knows = scheduler and type(scheduler).has_node is not Scheduler.has_node
    if scheduler and knows and not scheduler.login and scheduler.is_installed():
        with debug.suppress(NoAnswer):
            return list(filter(scheduler.has_node, names))
    return list(names)
