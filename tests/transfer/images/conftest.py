import tempfile
from pathlib import Path

import pytest

from lab import Lab
from lab.engines import add_compose, need_engines, start_docker, start_podman
from project import Project


@pytest.fixture(scope="module")
def engines(lab_available):
    """Docker on the controller and on n1 and n2, Podman on n3 and n4, each with another Compose."""
    need_engines()
    with Lab(hosts=4) as lab:
        start_docker(lab.controller, lab["n1"], lab["n2"])
        start_podman(lab["n3"], lab["n4"])
        add_compose(lab["n1"], "plugin")
        add_compose(lab["n2"], "standalone")
        add_compose(lab["n3"], "podman-compose")
        yield lab


@pytest.fixture
def site(engines):
    """A folder that only the controller has, with a cluster of the four hosts."""
    project = Project(Path(tempfile.mkdtemp(dir=engines.private)), engines)
    project.write("cluster.yaml", "hosts: n[1-4]")
    return project
