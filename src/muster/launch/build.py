"""A run and its place on the nodes, turned into a Job. Pure, so --dry-run shows the real thing."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field

from muster.core.cluster import Host
from muster.core.environment import EnvChange, Environment
from muster.core.job import Job, NodeJob, Process, log_name
from muster.core.manifest import Run
from muster.core.shell import fill_slots, quote
from muster.launch.prelude import build_prelude, export, secret_carriers

# The prelude travels in this variable and not in argv, which every user of the node can read.
PRELUDE = "MUSTER_PRELUDE"
RUN_PRELUDE = f'eval "${PRELUDE}"; '
PACKAGES_FILE = "packages.json"


@dataclass(frozen=True)
class Site:
    """What a Job needs to know of one node. The paths are the node's."""

    host: Host
    run_dir: str
    attempt_dir: str
    workloads: str  # the zip file of muster_workloads
    network: dict[str, str] = field(default_factory=dict)
    bash: bool = True

    @property
    def paths(self) -> dict[str, str]:
        return {"run_dir": self.run_dir, "hostfile": f"{self.attempt_dir}/hostfile"}


@dataclass(frozen=True)
class Placement:
    sites: tuple[Site, ...]
    address: str
    port: str
    attempt: int = 0
    network_is_declared: bool = False  # so it beats what a node's login scripts set


def build_job(run: Run, placement: Placement, active: Environment | None = None) -> Job:
    """Raises ValueError if a node's path cannot stand where the command puts it."""
    hostfile = "".join(f"{s.host.target} slots={run.ranks_per_node}\n" for s in placement.sites)
    nodes = []
    for index, site in enumerate(placement.sites):
        processes = tuple(
            _process(run, placement, index, rank, variables, active)
            for rank, variables in _ranks(run, index)
        )
        files = {site.paths["hostfile"]: hostfile}
        nodes.append(NodeJob(site.host.name, processes, (site.run_dir, site.attempt_dir), files))
    return Job(tuple(nodes))


def _ranks(run: Run, node: int) -> list[tuple[int, dict[str, str]]]:
    """The processes of one node: each one's number, and the variables that its launcher adds."""
    if run.launcher != "torch":
        return [(node, {})] if run.launcher == "node" or node == 0 else []
    ranks = []
    for local in range(run.ranks_per_node):
        rank = node * run.ranks_per_node + local
        variables = {
            "RANK": rank,
            "LOCAL_RANK": local,
            "WORLD_SIZE": run.world_size,
            "LOCAL_WORLD_SIZE": run.ranks_per_node,
            "GROUP_RANK": node,
            "GROUP_WORLD_SIZE": run.nodes,
            "ROLE_NAME": "default",
            "ROLE_RANK": rank,
            "ROLE_WORLD_SIZE": run.world_size,
            "TORCHELASTIC_RUN_ID": run.id,
            "TORCHELASTIC_MAX_RESTARTS": 0,
            # Rank 0 hosts the store, since there is no torchrun to do it.
            "TORCHELASTIC_USE_AGENT_STORE": False,
        }
        ranks.append((rank, {name: str(value) for name, value in variables.items()}))
    return ranks


def _process(
    run: Run,
    placement: Placement,
    node: int,
    rank: int,
    variables: dict[str, str],
    active: Environment | None,
) -> Process:
    site = placement.sites[node]
    layers = _layers(run, site.host)
    env = {
        "MASTER_ADDR": placement.address,
        "MASTER_PORT": placement.port,
        "NODE_RANK": str(node),
        "NNODES": str(run.nodes),
        "MUSTER_HOST": site.host.name,
        "MUSTER_HOSTFILE": site.paths["hostfile"],
        "MUSTER_ATTEMPT": str(placement.attempt),
        "MUSTER_RUN_DIR": site.run_dir,
        "MUSTER_RUN_ID": run.id,
        **variables,
    }
    # Python holds back its output when that goes to a pipe, and a killed rank would lose it.
    defaults = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    (env if placement.network_is_declared else defaults).update(site.network)
    if run.launcher == "torch":
        env["TORCHELASTIC_RESTART_COUNT"] = str(placement.attempt)
        defaults["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"
        if run.ranks_per_node > 1:
            defaults["OMP_NUM_THREADS"] = "1"
    prelude = [f"unset {PRELUDE}", *build_prelude(layers, active), *_workloads(run, layers, site)]
    if rank == 0:
        prelude.append(_list_packages(site))
    env[PRELUDE] = fill_slots("\n".join(prelude), site.paths)
    # Under ssh, Debian's bash would read ~/.bashrc again, and a banner would land in the log.
    shell = ("bash", "--norc", "-eo", "pipefail", "-c") if site.bash else ("sh", "-ec")
    return Process(
        rank=rank,
        argv=(*shell, RUN_PRELUDE + fill_slots(run.command, site.paths)),
        cwd=fill_slots(run.workdir, site.paths),
        log=f"{site.attempt_dir}/{log_name(rank)}",
        env=env,
        defaults=defaults,
        secrets=secret_carriers(layers),
    )


def _layers(run: Run, host: Host) -> list[Environment]:
    """A host's own `env` comes right after its cluster's."""
    cluster, *rest = run.environment or (Environment(),)
    return [dataclasses.replace(cluster, env=cluster.env + host.env), *rest]


def _workloads(run: Run, layers: list[Environment], site: Site) -> list[str]:
    """Make muster_workloads importable, unless `env` fixes PYTHONPATH and has no use for it."""
    changes = [change for layer in layers for change in layer.env if change.name == "PYTHONPATH"]
    if changes and changes[-1].action in ("set", "unset") and not run.uses_workloads:
        return []
    return [export(EnvChange("PYTHONPATH", "append", site.workloads))]


def _list_packages(site: Site) -> str:
    """Only the job's own shell knows which Python the job gets."""
    return (
        f'PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}"{quote(site.workloads)} '
        '"$(command -v python || command -v python3)" -m muster_workloads.versions '
        f"{quote(f'{site.attempt_dir}/{PACKAGES_FILE}')} >/dev/null 2>&1 || true"
    )
