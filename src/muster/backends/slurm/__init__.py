"""Slurm: sbatch gets the nodes, and srun reaches them."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence

from muster.backends.base import (
    Allocation,
    Backend,
    CurrentJob,
    Key,
    Note,
    Transport,
    with_excluded,
)
from muster.backends.scheduler import Scheduler
from muster.core import hostlist
from muster.core.cluster import Cluster, Host
from muster.core.errors import InputError


class SlurmBackend(Backend):
    job_variables = ("SLURM_",)
    hidden_from_mpirun = ("SLURM_JOBID", "SLURM_JOB_ID", "SLURM_NODELIST")

    def key(self) -> Key:
        from muster.backends.slurm.keys import KEY

        return KEY

    def transport(self, cluster: Cluster, lease: float, note: Note) -> Transport:
        from muster.backends.slurm.transport import SrunTransport

        return SrunTransport(cluster, note)

    def allocation(self) -> Allocation:
        from muster.backends.slurm.ranks import Srun

        # Not exclusive: two commands can work in one allocation, and two jobs that ask for no
        # accelerators see the same ones.
        return Allocation(
            holds_controller=True,
            sees_controller_files=True,
            inherits_environment=True,
            rank_starter=Srun(os.environ),
        )

    def accelerators(self, cluster: Cluster) -> int | None:
        from muster.backends.slurm.config import Slurm

        return Slurm.of(cluster).gpus if cluster.submits else None

    def scheduler(self, cluster: Cluster) -> Scheduler:
        from muster.backends.slurm.scheduler import SlurmScheduler

        return SlurmScheduler(cluster)

    def site(self, cluster: Cluster) -> str:
        from muster.backends.slurm.scheduler import site_name

        return site_name(cluster)

    def excluding(self, cluster: Cluster, names: Sequence[str]) -> Cluster:
        return with_excluded(cluster, names)

    def drain_command(self, cluster: Cluster, name: str, why: str) -> str:
        return _update(cluster, name, "State=DRAIN", f"Reason={why}")

    def resume_command(self, cluster: Cluster, name: str) -> str:
        return _update(cluster, name, "State=RESUME")

    def current_job(self) -> CurrentJob | None:
        if not (job := os.environ.get("SLURM_JOB_ID")):
            return None
        nodes = os.environ.get("SLURM_JOB_NODELIST", "")
        try:
            return CurrentJob(job, tuple(Host(name, name) for name in hostlist.expand(nodes)))
        except ValueError as error:
            raise InputError(str(error), "$SLURM_JOB_NODELIST") from None

    def suggestion(self, in_job: bool) -> tuple[dict[str, str], str] | None:
        from muster.backends.slurm.client import default_partition

        partition = (in_job and os.environ.get("SLURM_JOB_PARTITION")) or default_partition()
        return (
            ({"partition": partition}, "also account, time, gpus_per_node") if partition else None
        )


def _update(cluster: Cluster, name: str, *settings: str) -> str:
    which = ["-M", other] if (other := (cluster.config or {}).get("cluster")) else []
    return shlex.join(["scontrol", *which, "update", f"NodeName={name}", *settings])


BACKEND = SlurmBackend()
