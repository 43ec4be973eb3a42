"""cluster.yaml, and which hosts a command uses."""

from __future__ import annotations

import dataclasses
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from muster.config import yamlfile
from muster.config.checks import ChecksKeys, build_checks
from muster.config.environment import Env, EnvironmentBuilder, EnvironmentKeys
from muster.config.fields import (
    Line,
    Many,
    Port,
    Section,
    parsed_by,
    short_for,
    validate,
    where_is,
    whole_number,
)
from muster.config.hosts import check_user, name_apart, parse_hosts, read_hostfile, without
from muster.config.prepare import PrepareKeys
from muster.config.slurm import SlurmKeys, allocated_hosts, build_slurm, place
from muster.config.templates import Scope
from muster.config.values import Text
from muster.core import hostlist
from muster.core.cluster import Cluster, Host, Network, Ssh
from muster.core.codec import digest
from muster.core.errors import InputError


def _one_word(text: Text) -> str:
    if not re.fullmatch(r"[\w\[:][\w.,:@%\[\]+-]*", text):
        raise ValueError(f'"{text}" is not a name or an address. Write one word, with no - first.')
    return str(text)


User = Annotated[str, parsed_by(check_user)]
Word = Annotated[str, parsed_by(_one_word)]


class HostKeys(Section):
    host: Line
    user: User | None = None
    port: Port | None = None
    address: Word | None = None
    env: Env = {}


class SshKeys(Section):
    user: User | None = None
    port: Port | None = None
    key: Line | None = None
    jump: Word | None = None
    options: Many[Line] = []
    python: Line | None = None


class NetworkKeys(Section):
    interface: Word | None = None
    hcas: Many[Word] = []
    # Read only for an experiment, so that other commands work when these files are stale.
    order: Line | None = None
    graph: Line | None = None


class ClusterKeys(EnvironmentKeys):
    hosts: Many[Annotated[HostKeys, short_for("host")]] | None = None
    hostfile: Line | None = None
    local: Annotated[int, parsed_by(lambda text: whole_number(text, most=1024))] | None = None
    slurm: SlurmKeys | None = None
    ssh: SshKeys | None = None
    network: NetworkKeys | None = None
    storage: Line | None = None
    prepare: PrepareKeys | None = None
    checks: ChecksKeys | None = None


@dataclass(frozen=True)
class HostChoice:
    """What the command line says about hosts: -w, --hostfile, -c and -x."""

    hosts: str | None = None
    hostfile: Path | None = None
    cluster: Path | None = None
    exclude: str | None = None
    any_number: bool = False  # they are only looked at, so they may be too few for a run


@dataclass(frozen=True)
class LoadedCluster:
    cluster: Cluster
    keys: ClusterKeys
    files: tuple[Path, ...]  # what was read to make it
    fallback: bool  # nothing named any host, so it is this machine
    any_number: bool = False


def load_cluster(
    choice: HostChoice,
    builder: EnvironmentBuilder,
    declared: Any = None,
    slurm: SlurmKeys | None = None,
) -> LoadedCluster:
    """`declared` and `slurm` are an experiment's `cluster:` and `slurm:`. With -w or --hostfile,
    the cluster file that would otherwise apply still gives everything but the list of hosts."""
    if choice.hosts is not None and choice.hostfile:
        raise InputError("both --hosts and --hostfile are given. Keep one.")
    tree, where, files = _find_file(choice, declared)
    yamlfile.refuse_unfilled(tree)
    keys = validate(ClusterKeys, tree, where)
    sources = [key for key in ("hosts", "hostfile", "local") if getattr(keys, key) is not None]
    named = bool(sources or choice.hostfile) or choice.hosts is not None
    sources += ["slurm"] if "slurm" in tree else []
    if len(sources) > 1:
        message = f"both `{sources[0]}` and `{sources[1]}` are set. Keep one."
        raise InputError(message, where_is(tree, [sources[1]], where))

    request = build_slurm(keys.slurm, slurm) if slurm or "slurm" in tree else None
    scheduled = not named and bool(request or allocated_hosts())
    listed = _listed_hosts(keys.hosts or [], builder)
    if choice.hostfile:
        where = "--hostfile"
        hosts = _with_details(read_hostfile(choice.hostfile, where), listed)
        files.append(choice.hostfile.absolute())
    elif choice.hosts is not None:
        where = "--hosts"
        hosts = _with_details(parse_hosts(choice.hosts, where), listed)
    elif keys.hostfile:
        hosts = read_hostfile(keys.hostfile.local_path(), keys.hostfile.where)
        files.append(keys.hostfile.local_path())
    elif scheduled:
        hosts = allocated_hosts()
    elif keys.local or not where:
        names = [f"local{n}" for n in range(keys.local)] if keys.local else ["localhost"]
        hosts = [Host(name, name, local=True) for name in names]
    else:
        hosts = listed
    if not (hosts or scheduled):
        raise InputError("no hosts are named. Give `hosts`, `hostfile`, `local` or `slurm`.", where)

    hosts, repeated = name_apart(hosts)
    if repeated:
        builder.warnings[f"{where}: {repeated[0]} is listed more than once; it counts once."] = None
    ssh = _ssh(keys.ssh or SshKeys())
    if len(hosts) == 1 and hosts[0].target == "localhost" and not keys.ssh:
        hosts = [dataclasses.replace(hosts[0], local=not (hosts[0].user or hosts[0].port))]
    if keys.storage and "{{" in keys.storage:
        message = "`storage` takes no placeholder. Each experiment and run gets a folder inside it."
        raise InputError(message, keys.storage.where)
    network = keys.network or NetworkKeys()
    cluster = Cluster(
        hosts=tuple(hosts),
        ssh=ssh,
        network=Network(network.interface, tuple(network.hcas)),
        storage=keys.storage.node_path() if keys.storage else None,
        checks=build_checks(keys.checks),
    )
    machines = [(host.target, host.port or ssh.port, host.address, host.env) for host in hosts]
    identity = digest([machines, ssh.jump, cluster.network.interface, cluster.network.hcas])
    kept = without(hosts, choice.exclude) if hosts else ()
    cluster = dataclasses.replace(cluster, hosts=kept, identity=identity)
    cluster = place(cluster, request, named, choice.exclude)
    return LoadedCluster(cluster, keys, tuple(files), not (where or scheduled), choice.any_number)


def _find_file(choice: HostChoice, declared: Any) -> tuple[Any, str, list[Path]]:
    if choice.cluster:
        path, asker = choice.cluster, "--cluster"
    elif isinstance(declared, Text):
        path, asker = declared.local_path(), declared.where
    elif declared:
        return declared, next(yamlfile.scalars(declared), Text("")).where or "cluster", []
    elif named := os.environ.get("MUSTER_CLUSTER"):
        path, asker = Path(named).expanduser(), "$MUSTER_CLUSTER"
    elif Path("cluster.yaml").exists():
        path, asker = Path("cluster.yaml"), ""
    else:
        return {}, "", []
    tree = yamlfile.load_file(path, "cluster file", asker)
    return tree, next((key.where for key in tree), str(path)), [path.absolute()]


def _listed_hosts(items: list[HostKeys], builder: EnvironmentBuilder) -> list[Host]:
    hosts: list[Host] = []
    for item in items:
        group = parse_hosts(item.host, item.host.where, hostlist.MAX_HOSTS - len(hosts))
        if item.address and len(group) > 1:
            message = f"one address cannot serve the {len(group)} hosts of {item.host}. List each."
            raise InputError(message, item.host.where)
        env = builder.changes(item.env, Scope())
        for host in group:
            user = host.user or item.user
            hosts.append(Host(host.name, host.target, user, item.port, item.address, env=env))
    return hosts


def _with_details(hosts: list[Host], listed: list[Host]) -> list[Host]:
    """A host that the cluster file describes keeps its user, port, address and env."""
    known = {host.target: host for host in reversed(listed)}
    return [
        dataclasses.replace(
            other, user=host.user or other.user, port=host.port or other.port, slots=host.slots
        )
        if (other := known.get(host.target))
        else host
        for host in hosts
    ]


def _ssh(keys: SshKeys) -> Ssh:
    if keys.key and not os.path.isfile(keys.key.local_path()):
        message = f"the key {keys.key.local_path()} does not exist. Check the path."
        raise InputError(message, keys.key.where)
    for option in keys.options:
        if not re.fullmatch(r"[A-Za-z0-9]+[= ].+", option):
            raise InputError(f'"{option}" is not an ssh option. Write Name=value.', option.where)
    return Ssh(
        user=keys.user,
        port=keys.port,
        key=str(keys.key.local_path()) if keys.key else None,
        jump=keys.jump,
        options=tuple(map(str, keys.options)),
        python=str(keys.python) if keys.python else None,
    )
