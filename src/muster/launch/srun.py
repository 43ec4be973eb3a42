"""A second Slurm step, beside the agents' own, for ranks that Slurm itself must start."""

from __future__ import annotations

from collections.abc import Sequence

from muster.core.job import Process
from muster.launch.mpi import OPEN_MPI
from muster.launch.processes import Launch
from muster.launch.shim import PREPARE_UNDO, REMEMBER, UNDO

TASKS_FILE = "tasks"
# The MPI that is loaded decides, then the site's default, then what this Slurm was built with.
_CHOOSE_MPI = f"""\
muster_mpi=${{SLURM_MPI_TYPE-}}
[ -n "$muster_mpi" ] || case $(mpirun --version 2>&1) in
{OPEN_MPI}) muster_mpi=pmix;;
*HYDRA*|*Intel*) muster_mpi=pmi2;;
*) muster_mpi=$(scontrol show config | sed -n 's/^MpiDefault *= *//p') || true
   case $muster_mpi in ''|none|'(null)') muster_mpi=pmix;; esac;;
esac
case $muster_mpi:$(srun --mpi=list 2>&1) in pmix:*pmix*) ;; pmix:*) muster_mpi=pmi2;; esac
"""
NO_HOST_PYTHON = "unset PYTHONPATH PYTHONHOME PYTHONUSERBASE VIRTUAL_ENV CONDA_PREFIX"


def tasks_file(launch: Launch, nodes: Sequence[int]) -> str:
    """Each task's node. Slurm would sort a plain list of nodes, and with it the ranks."""
    return "".join(f"{launch.placement.nodes[node].host.name}\n" for node in nodes)


def srun_launcher(launch: Launch, tasks: int, words: str) -> Process:
    """`words` are more flags, and the command of each task."""
    last = [
        _CHOOSE_MPI if launch.run.launcher == "mpi" else "muster_mpi=none",
        'muster_srun=$(command -v srun) || { echo "srun: command not found" >&2; exit 127; }',
        # Each task gets a copy of this environment, so the first node's own must be out of it.
        PREPARE_UNDO + UNDO,
        "unset SLURM_NNODES SLURM_JOB_NUM_NODES SLURM_NTASKS_PER_NODE SLURM_CPUS_PER_TASK",
        *([NO_HOST_PYTHON] if launch.run.container else []),
        f"export SLURM_HOSTFILE={launch.placement.pipes(0)}/{TASKS_FILE}",
    ]
    # Without --wait, a site's WaitTime would end a rank that goes on saving after the others.
    command = f"""\
exec "$muster_srun" --overlap --mpi="$muster_mpi" --ntasks={tasks} --distribution=arbitrary \\
  --whole --overcommit --cpu-bind=none --export=ALL --kill-on-bad-exit=1 --wait=0 {words}"""
    return launch.outside(0, command, REMEMBER, last)
