"""Real Apptainer, as an ordinary user, on a site that offers it through its environment."""

import os
import signal

import pytest

from lab.engines import BUSYBOX
from lab.machine import UID, wait_for
from lab.software import APPTAINER, need
from launch.watching import await_output
from project import finish

SITE = {
    "pre_setup": f"PATH=$PATH:{APPTAINER}/bin; export PYTHONPATH=/of/the/host",
    "timeout": "60s",
}


@pytest.fixture(scope="module")
def image(_both_kinds):
    need(APPTAINER, BUSYBOX)
    lab = _both_kinds.lab
    lab.controller.sh(
        f"""mkdir -p root/bin root/usr; echo yes >root/in-the-image; cp {BUSYBOX} root/bin
        for name in $({BUSYBOX} --list | grep -vx busybox); do ln -s busybox root/bin/$name; done
        ln -s usr/lib root/lib; ln -s usr/lib64 root/lib64
        PATH=$PATH:{APPTAINER}/bin apptainer build {lab.shared}/job.sif root""",
        user=True,
        cwd="/tmp",
    )
    # Mounting a .sif takes FUSE, which a machine may keep from ordinary users.
    fuse = lab.hosts[0].sh("test ! -w /dev/fuse || echo yes", user=True)
    return {"image": str(lab.shared / "job.sif"), "options": [] if fuse else ["--unsquash"]}


def test_ranks_run_inside_without_the_host_s_python(cluster, image):
    cluster.experiment(
        container=image,
        ranks_per_node=2,
        env={"ODD": "a,b $c"},
        run='echo $(cat /in-the-image) $(id -u) $RANK "$ODD"; echo $PYTHONPATH | grep -v of/the',
        **SITE,
    )
    (run,) = cluster.run("--json", "-w", "n2,n1").runs
    for rank in range(4):
        assert cluster.log(run["id"], rank).read_text().count(f"yes {UID} {rank} a,b $c\n")
    assert not cluster.lab.job_processes()


def test_slurm_starts_mpi_ranks_inside(on_slurm, image, ring):
    shared = [f"{path}:{path}:ro" for path in ("/usr", "/etc/alternatives", "/etc/openmpi", ring)]
    on_slurm.experiment(
        container=image | {"mounts": shared},
        launcher="mpi",
        run=f"cat /in-the-image; {ring}; echo $PYTHONPATH | grep -v of/the",
        **SITE,
    )
    (run,) = on_slurm.run("--json", "-w", "n2,n1").runs
    lines = on_slurm.log(run["id"], 1).read_text().splitlines()
    assert {"yes", "n1: rank 1 of 2, sum 1"} <= set(lines)
    assert not any("PMIX ERROR" in line for line in lines)


def test_nothing_outlives_a_killed_controller(over_ssh, image):
    over_ssh.experiment(container=image, run="setsid sleep 601 & echo up; sleep 602", **SITE)
    process = over_ssh.start("run", "experiment.yaml", "-w", "n1")
    await_output(process, over_ssh, 0, "up\n")
    os.kill(process.inner, signal.SIGKILL)
    finish(process, -signal.SIGKILL)
    wait_for(lambda: not over_ssh.lab.job_processes(), 10, "the ranks to end")
