import tempfile
from pathlib import Path

import pytest

from backends.slurm.endings import under_way
from lab import Lab
from lab.slurm import Slurm, need_slurm
from project import Project


@pytest.fixture(scope="package")
def endings(lab_available):
    need_slurm()
    with under_way() as started:
        yield started


@pytest.fixture(scope="package")
def _standing_slurm(lab_available, request):
    """n1 to n3 are compute nodes, with no sshd. n4 is a login node."""
    need_slurm()
    if any("endings" in item.fixturenames for item in request.session.items):
        request.getfixturevalue("endings")
    with Lab(hosts=4) as lab:
        yield Slurm(lab, lab.hosts[:3])


@pytest.fixture
def slurm(_standing_slurm):
    yield _standing_slurm
    _standing_slurm.clear()
    _standing_slurm.lab.end_user_processes()


@pytest.fixture
def site(slurm):
    """A user's folder on the cluster's shared file system, with a cluster file for Slurm."""
    project = Project(Path(tempfile.mkdtemp(dir=slurm.lab.shared)), slurm.lab)
    project.write("cluster.yaml", "slurm: {partition: main}\n")
    return project
