import tempfile
from pathlib import Path

import pytest

from lab import HOME, Lab, bare
from project import Project


@pytest.fixture(scope="session")
def _bare_lab(lab_available):
    with Lab(hosts=3) as lab:
        for host in lab.hosts:
            bare.make_bare(host)
            bare.take_passwords(lab, host)
        yield lab


@pytest.fixture
def hosts(_bare_lab):
    """Three untuned hosts that take the user's key or password, and have no sudo."""
    lab = _bare_lab
    public_key = (lab.controller.home / ".ssh/id_ed25519.pub").read_text()
    bare.forget_each_other(lab)
    lab.controller.write(f"{HOME}/.ssh/known_hosts", lab.known_hosts)
    for host in lab.hosts:
        bare.reset(host)
        host.write(f"{HOME}/.ssh/authorized_keys", public_key, 0o600)
    yield lab.hosts
    lab.end_user_processes()


@pytest.fixture
def admin(_bare_lab, hosts):
    """A folder on the controller of `hosts`, whose cluster.yaml names them."""
    project = Project(Path(tempfile.mkdtemp(dir=_bare_lab.private)), _bare_lab)
    project.write("cluster.yaml", "hosts: n[1-3]\n")
    return project
