"""A run and its place on the nodes, turned into a Job. Pure, so --dry-run shows the real thing.

Three choices are made one after another: what each rank runs, which program starts the ranks, and
what that program runs inside of.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from muster.core.environment import Environment
from muster.core.job import Job, NodeJob, Process, launcher_log_name
from muster.core.manifest import Run
from muster.launch import mpi, scripted, shim
from muster.launch.containers import enclose
from muster.launch.processes import PACKAGES_FILE, PRELUDE, RUN_PRELUDE, Launch, torch_variables
from muster.launch.sites import NodeContext, Placement

__all__ = ["PACKAGES_FILE", "PRELUDE", "RUN_PRELUDE", "NodeContext", "Placement", "build_job"]

_SCRIPTED = ("torchrun", "deepspeed")


def build_job(
    run: Run,
    placement: Placement,
    active: Environment | None = None,
    only: Collection[int] | None = None,
) -> Job:
    """`only` is for a step, and holds the numbers of the nodes on which it runs.
    Raises ValueError if a node's path cannot stand where the command puts it."""
    launch = Launch(run, placement, active)
    hostfile = "".join(f"{s.host.target} slots={run.ranks_per_node}\n" for s in placement.sites)
    shares = []
    for node, site in enumerate(placement.sites):
        wanted = only is None or node in only
        processes = _ranks(launch, node, list_packages=only is None) if wanted else ()
        files = {site.paths["hostfile"]: hostfile}
        share = NodeJob(site.host.name, processes, (site.run_dir, site.attempt_dir), files)
        if processes and (run.container or run.launcher in ("mpi", *_SCRIPTED)):
            files[launch.paths(node)["hostfile"]] = hostfile
            share = _under_launcher(launch, node, share)
        shares.append(share)
    if (starter := placement.allocation.rank_starter) and _by_cluster(launch):
        shares[0] = starter.lead(launch, shares)
    is_mpi = run.launcher == "mpi"
    return Job(tuple(shares), led=is_mpi or _by_cluster(launch), mpi=is_mpi)


def _ranks(launch: Launch, node: int, list_packages: bool) -> tuple[Process, ...]:
    run = launch.run
    if run.launcher in ("node", "none"):
        numbers = range(node, node + (run.launcher == "node" or node == 0))
    else:
        numbers = range(node * run.ranks_per_node, (node + 1) * run.ranks_per_node)
    command = scripted.rank_command(launch) if run.launcher in _SCRIPTED else run.command
    first = [shim.UNDO] if run.launcher in ("mpi", *_SCRIPTED) else []
    if run.launcher == "mpi":
        first += [*mpi.NO_SINGLETONS, *mpi.apart(launch, node)]
    processes = []
    for rank in numbers:
        ours = run.launcher in ("torch", "mpi")  # the other launchers set these themselves
        variables = torch_variables(run, rank, launch.placement.attempt) if ours else {}
        last = [launch.list_packages(node)] if list_packages and rank == 0 else []
        processes.append(launch.rank(node, rank, command, variables, first, last))
    return tuple(processes)


def _by_cluster(launch: Launch) -> bool:
    starter = launch.placement.allocation.rank_starter
    return bool(starter and starter.takes(launch))


def _under_launcher(launch: Launch, node: int, share: NodeJob) -> NodeJob:
    run, pipes = launch.run, launch.placement.pipes(node)
    scripts = {"shim": shim.SHIM}
    for process in share.processes:
        scripts[f"rank-{process.rank}"] = shim.rank_script(
            process, enclose.starts_anywhere(launch, node)
        )
    launcher = None
    if run.launcher in _SCRIPTED:
        launcher = _launcher(launch, node, scripted.launcher_command(launch, node))
        scripts["shim.py"] = shim.PYTHON_SHIM
        if run.launcher == "deepspeed":
            scripts["slots"] = scripted.deepspeed_hostfile(launch)
    elif run.launcher == "mpi" and not _by_cluster(launch):
        launcher = _launcher(launch, node, mpi.launcher_command(launch, node))
        if node == 0:
            scripts["rsh"] = mpi.remote_shell(launch)
    files = share.files | {f"{pipes}/{name}": text for name, text in scripts.items()}
    share = dataclasses.replace(share, files=files, pipes=pipes, launcher=launcher)
    return enclose.enclose(launch, node, share, _by_cluster(launch)) if run.container else share


def _launcher(launch: Launch, node: int, command: str) -> Process:
    process = launch.rank(node, node, command, {}, shim.REMEMBER, [shim.PREPARE_UNDO])
    log = f"{launch.placement.sites[node].attempt_dir}/{launcher_log_name(node)}"
    return dataclasses.replace(process, log=log)
