"""A run and its place on the nodes, turned into a Job. Pure, so --dry-run shows the real thing.

Three choices are made one after another: what each rank runs, which program starts the ranks, and
what that program runs inside of.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping

from muster.core.environment import Environment
from muster.core.job import Job, NodeJob, Process, launcher_log_name
from muster.core.manifest import Run
from muster.launch import mpi, preload, ray, scripted, shim
from muster.launch.binding import binding_lines
from muster.launch.containers import enclose
from muster.launch.libraries import library_defaults
from muster.launch.placement import Placement
from muster.launch.processes import Launch, torch_variables

_SCRIPTED = ("torchrun", "deepspeed")


def build_job(
    run: Run,
    placement: Placement,
    active: Environment | None = None,
    only: Collection[int] | None = None,
) -> Job:
    """`only` is for a step, and holds the numbers of the nodes on which it runs.
    Raises ValueError if a node's path cannot stand where the command puts it."""
    # The nodes beyond the run's own are its services'.
    idle = [NodeJob(context.host.name, ()) for context in placement.nodes[run.nodes :]]
    placement = dataclasses.replace(placement, nodes=placement.nodes[: run.nodes])
    if run.launcher == "ray":
        run, placement = ray.joined(
            dataclasses.replace(run, launcher="none", preload=()), placement
        )
    launch = Launch(run, placement, active)
    hostfile = "".join(f"{c.host.target} slots={run.ranks_per_node}\n" for c in placement.nodes)
    slots = scripted.deepspeed_hostfile(launch) if run.launcher == "deepspeed" else ""
    node_jobs = []
    taking_part = range(len(placement.nodes)) if only is None else sorted(only)
    tasks = placement.allocation.rank_starter.task_setup(launch, taking_part)
    for node, context in enumerate(placement.nodes):
        wanted = only is None or node in only
        processes = _ranks(launch, node, tasks, is_job=only is None) if wanted else ()
        files = {context.paths["hostfile"]: hostfile}
        node_job = NodeJob(
            context.host.name, processes, (context.run_dir, context.attempt_dir), files
        )
        if processes and (run.container or run.launcher in ("mpi", *_SCRIPTED)):
            files[launch.paths(node)["hostfile"]] = hostfile
            files |= {f"{placement.pipes(node)}/slots": slots} if slots else {}
            node_job = _under_launcher(launch, node, node_job)
        node_jobs.append(node_job)
    if _by_cluster(launch):
        node_jobs[0] = placement.allocation.rank_starter.lead(launch, node_jobs)
    is_mpi = run.launcher == "mpi"
    return Job((*node_jobs, *idle), led=is_mpi or _by_cluster(launch), mpi=is_mpi)


def _ranks(
    launch: Launch, node: int, tasks: Mapping[int, str], is_job: bool
) -> tuple[Process, ...]:
    run = launch.run
    if run.launcher in ("node", "none"):
        numbers = range(node, node + (run.launcher == "node" or node == 0))
    else:
        numbers = range(node * run.ranks_per_node, (node + 1) * run.ranks_per_node)
    command = scripted.rank_command(launch) if run.launcher in _SCRIPTED else run.command
    first = [shim.UNDO] if run.launcher in ("mpi", *_SCRIPTED) else []
    if run.launcher == "mpi":
        first += mpi.NO_SINGLETONS
    processes, bindings = [], binding_lines(launch, node)
    forks = is_job and run.preload and not preload.why_cold(launch)
    command = preload.without_shell(launch, node, command) if forks else command
    for rank in numbers:
        ours = run.launcher in ("torch", "mpi")  # the other launchers set these themselves
        variables = torch_variables(run, rank, launch.placement.attempt) if ours else {}
        last = [launch.list_packages(node)] if is_job and rank == 0 else []
        last += launch.boot(node) if is_job else []
        last += [preload.hook(launch, node)] if forks else []
        last += [bindings[rank % run.ranks_per_node]] if bindings else []
        last += [terminal.line(rank)] if (terminal := launch.placement.terminal) else []
        own = [*first, tasks[rank]] if rank in tasks else first
        more = library_defaults(launch, node, rank) if is_job else {}
        more |= mpi.rank_defaults(launch, node) if run.launcher == "mpi" else {}
        process = launch.rank(node, rank, command, variables, own, last, more)
        processes.append(dataclasses.replace(process, preload=run.preload) if forks else process)
    return tuple(processes)


def _by_cluster(launch: Launch) -> bool:
    return launch.placement.allocation.rank_starter.takes(launch)


def _under_launcher(launch: Launch, node: int, node_job: NodeJob) -> NodeJob:
    run, pipes = launch.run, launch.placement.pipes(node)
    scripts = {"shim": shim.SHIM}
    for process in node_job.processes:
        scripts[f"rank-{process.rank}"] = shim.rank_script(
            process, enclose.starts_anywhere(launch, node)
        )
    launcher = None
    if run.launcher in _SCRIPTED:
        launcher = _launcher(launch, node, scripted.launcher_command(launch, node))
        scripts["shim.py"] = shim.PYTHON_SHIM
    elif run.launcher == "mpi" and not _by_cluster(launch):
        launcher = _launcher(launch, node, mpi.launcher_command(launch, node))
        if node == 0:
            scripts["rsh"] = mpi.remote_shell(launch)
    files = node_job.files | {f"{pipes}/{name}": text for name, text in scripts.items()}
    node_job = dataclasses.replace(node_job, files=files, pipes=pipes, launcher=launcher)
    return (
        enclose.enclose(launch, node, node_job, _by_cluster(launch)) if run.container else node_job
    )


def _launcher(launch: Launch, node: int, command: str) -> Process:
    more = mpi.launcher_defaults(launch) if launch.run.launcher == "mpi" and not node else None
    process = launch.rank(node, node, command, {}, shim.REMEMBER, [shim.PREPARE_UNDO], more)
    log = f"{launch.placement.nodes[node].attempt_dir}/{launcher_log_name(node)}"
    return dataclasses.replace(process, log=log)
