"""Open MPI 5 and Intel MPI on SSH hosts."""

import subprocess
import tempfile
from pathlib import Path

import pytest

from lab import Lab
from lab.machine import REPOSITORY
from lab.software import SITE, need
from project import Project

pytestmark = pytest.mark.slow
OPEN_MPI, INTEL = REPOSITORY / ".lab/openmpi5", REPOSITORY / ".lab/intelmpi"


@pytest.fixture(scope="module")
def twenty(lab_available):
    with Lab(hosts=20) as lab:
        for host in lab.hosts:  # so that only addresses lead to the others
            host.sh("sed -i '/^198/d' /etc/hosts")
        yield lab


def with_ring(lab, mpi):
    need(mpi / "lib/libmpi.so")
    project = Project(Path(tempfile.mkdtemp(dir=lab.shared)), lab)
    flags = [f"-I{mpi}/include", f"-L{mpi}/lib", f"-Wl,-rpath,{mpi}/lib", "-lmpi"]
    source = Path(__file__).with_name("ring.c")
    subprocess.run(["gcc", source, "-o", project.folder / "ring", *flags], check=True)
    return project


def test_open_mpi_5(twenty):
    project = with_ring(twenty, OPEN_MPI)
    project.write("settings", "export OMPI_MCA_btl_tcp_if_exclude=lo OMPI_MCA_pml=ob1")
    project.write("job.sh", ". ./settings; ./ring")
    project.experiment(
        launcher="mpi",
        ranks_per_node=2,
        timeout="60s",
        variants={
            "whole": {"run": "./ring", "conda": str(OPEN_MPI)},
            "own list": {"run": "bash job.sh", "conda": str(OPEN_MPI)},
            "crash": {"run": "./ring crash 3", "conda": str(OPEN_MPI)},
            # Its output hides all that MPI has said.
            "under MPICH": {"run": "./ring >/dev/null; seq 20000", "conda": str(SITE)},
        },
    )
    whole, own_list, crash, wrong = project.run("--json", "-w", "n3,n1,n2", status=1).runs
    for rank, host in enumerate(["n3", "n3", "n1", "n1", "n2", "n2"]):
        for run in whole, own_list:
            assert project.log(run["id"], rank).read_text() == f"{host}: rank {rank} of 6, sum 15\n"
    assert [crash["failure"][key] for key in ("cause", "host", "rank")] == ["killed", "n1", 3]
    assert "another MPI" in wrong["failure"]["advice"]
    assert not twenty.job_processes()


def test_intel_mpi_on_more_hosts_than_it_starts_without_a_tree(twenty):
    project = with_ring(twenty, INTEL)
    cores = "grep Cpus_allowed_list /proc/self/status"
    project.experiment(
        launcher="mpi", ranks_per_node=1, venv=str(INTEL), run="./ring", timeout="100s"
    )
    (run,) = project.run("--json", "-w", "n[1-20]").runs
    for rank in range(20):
        assert project.log(run["id"], rank).read_text() == (
            f"n{rank + 1}: rank {rank} of 20, sum 190\n"
        )
    assert not twenty.job_processes()

    project.experiment(launcher="mpi", ranks_per_node=2, venv=str(INTEL), run=cores)
    (run,) = project.run("--json", "-w", "n1").runs
    assert project.log(run["id"], 1).read_text() == twenty["n1"].sh(cores)
