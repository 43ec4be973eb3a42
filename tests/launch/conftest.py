import subprocess
import tempfile
from pathlib import Path

import pytest

from lab import Lab
from lab.engines import load_image, need_engines, start_docker, start_podman
from lab.slurm import Slurm, need_slurm
from lab.software import need
from project import Project

PROGRAMS = Path(__file__).parent


class Allocated(Project):
    """Its commands run inside an allocation of all the nodes."""

    forks = False  # salloc starts them

    def __init__(self, folder, slurm):
        super().__init__(folder, slurm.lab)
        self.slurm = slurm

    def start(self, *arguments, env=None):
        return self.slurm.salloc("-N4", *arguments, cwd=self.folder, env=env)


@pytest.fixture(scope="package")
def _both_kinds(lab_available):
    """Four hosts that are both SSH hosts and Slurm's nodes. None has a key for another."""
    need_slurm()
    with Lab(hosts=4) as lab:
        yield Slurm(lab, sshd=True)


@pytest.fixture
def slurm(_both_kinds):
    yield _both_kinds
    _both_kinds.clear()
    _both_kinds.lab.end_user_processes()


@pytest.fixture
def over_ssh(slurm):
    return Project(Path(tempfile.mkdtemp(dir=slurm.lab.shared)), slurm.lab)


@pytest.fixture
def on_slurm(slurm):
    return Allocated(Path(tempfile.mkdtemp(dir=slurm.lab.shared)), slurm)


@pytest.fixture(params=["over_ssh", "on_slurm"])
def cluster(request, slurm):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="package")
def engines(_both_kinds):
    """The hosts of each engine. All have the image `job:1`."""
    need_engines()
    hosts = _both_kinds.lab.hosts
    start_docker(*hosts[:2])
    start_podman(*hosts[2:])
    found = {"docker": hosts[:2], "podman": hosts[2:]}
    for engine, theirs in found.items():
        load_image(theirs, "job:1", {"in-the-image": "yes"}, engine)
    return found


@pytest.fixture(scope="package")
def ring(_both_kinds):
    """ring.c, built with Open MPI."""
    need("/usr/bin/mpicc.openmpi")
    program = _both_kinds.lab.shared / "ring"
    subprocess.run(["mpicc.openmpi", PROGRAMS / "ring.c", "-o", program], check=True)
    return program
