"""A second Slurm step, beside the agents' own, for ranks that Slurm itself must start."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from muster.backends.base import RankStarter
from muster.backends.slurm import pyxis
from muster.backends.slurm.pmi import choose_mpi
from muster.backends.slurm.tasks import task_setup
from muster.core.container import APPTAINERS
from muster.core.job import NodeJob, Process
from muster.core.shell import quote
from muster.launch.containers import flags
from muster.launch.containers.enclose import NO_HOST_PYTHON
from muster.launch.defaults import noted
from muster.launch.processes import Launch
from muster.launch.shim import PREPARE_UNDO, REMEMBER, SHELL, UNDO, pick_shim

_TASKS_FILE = "tasks"


class Srun(RankStarter):
    runtimes = {"pyxis": pyxis.TRIAL}
    variables = ("SLURM_MPI_TYPE", "SLURM_NETWORK", *pyxis.VARIABLES)

    def __init__(self, job: Mapping[str, str]) -> None:
        """`job` is the environment that Slurm gave the controller."""
        self._job = job

    def task_setup(self, launch: Launch, nodes: Sequence[int]) -> Mapping[int, str]:
        return task_setup(launch, nodes, self._job)

    def takes(self, launch: Launch) -> bool:
        """An engine's containers are out of Slurm's reach, so there the image's mpirun serves."""
        runtime = _runtime(launch)
        reachable = runtime is None or runtime in APPTAINERS
        return runtime == "pyxis" or (launch.run.launcher == "mpi" and reachable)

    def lead(self, launch: Launch, shares: Sequence[NodeJob]) -> NodeJob:
        """Under MPI each rank is a task. Otherwise a task is a node's Pyxis container."""
        run, placement = launch.run, launch.placement
        if run.launcher == "mpi":
            nodes = [node for node, share in enumerate(shares) for _ in share.processes]
            words = pick_shim(placement.private, "r=$SLURM_PROCID", run.ranks_per_node)
        else:
            nodes = [node for node, share in enumerate(shares) if share.processes]
            script = f'shift "$SLURM_PROCID"; exec {SHELL} "$0/node-$1/enter"'
            words = f"{SHELL} -c {quote(script)} {placement.private} {' '.join(map(str, nodes))}"
        if _runtime(launch) == "pyxis":
            words = f"{pyxis.srun_flags(launch)} {words}"
        # Each task's node. Slurm would sort a plain list of nodes, and with it the ranks.
        tasks = "".join(f"{shares[node].host}\n" for node in nodes)
        secrets = {k: v for share in shares for p in share.processes for k, v in p.secrets.items()}
        return dataclasses.replace(
            shares[0],
            files=shares[0].files | {f"{placement.pipes(0)}/{_TASKS_FILE}": tasks},
            pipes=placement.pipes(0),
            launcher=dataclasses.replace(_launcher(launch, len(nodes), words), secrets=secrets),
        )


def _runtime(launch: Launch) -> str | None:
    return flags.engine_of(launch, 0).runtime if launch.run.container else None


def _launcher(launch: Launch, tasks: int, words: str) -> Process:
    """`words` are more flags, and the command of each task."""
    enclosed = _runtime(launch) == "pyxis"
    kept = "|".join(["SLURM_NETWORK", *(pyxis.VARIABLES if enclosed else ())])
    defaults = pyxis.gpu_defaults(launch) if enclosed else {}
    last = [
        choose_mpi(launch, _runtime(launch)) if launch.run.launcher == "mpi" else "muster_mpi=none",
        'muster_srun=$(command -v srun) || { echo "srun: command not found" >&2; exit 127; }',
        # Each task gets a copy of this environment, so the first node's own must be out of it.
        # But what srun's plugins read stays.
        f"set --; for muster_name in $(env | grep -Eo '^({kept})[A-Za-z0-9_]*'); do",
        '  eval "set -- \\"\\$@\\" \\"$muster_name=\\${$muster_name-}\\""; done',
        PREPARE_UNDO + UNDO,
        '[ $# = 0 ] || export "$@"',
        *pyxis.applied(launch, defaults),
        "unset SLURM_NNODES SLURM_JOB_NUM_NODES SLURM_NTASKS_PER_NODE SLURM_CPUS_PER_TASK",
        *([NO_HOST_PYTHON] if launch.run.container else []),
        f"export SLURM_HOSTFILE={launch.placement.pipes(0)}/{_TASKS_FILE}",
    ]
    # Without --wait, a site's WaitTime would end a rank that goes on saving after the others.
    command = f"""\
exec "$muster_srun" --overlap --mpi="$muster_mpi" --ntasks={tasks} --distribution=arbitrary \\
  --whole --overcommit --cpu-bind=none --export=ALL --kill-on-bad-exit=1 --wait=0 {words}"""
    return noted(launch.outside(0, command, REMEMBER, last), defaults)
