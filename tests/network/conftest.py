import tempfile
from pathlib import Path

import pytest

from lab import Lab
from lab.links import Links
from project import Project


@pytest.fixture(scope="package")
def _eight_hosts(lab_available):
    with Lab(hosts=8) as lab:
        yield lab


@pytest.fixture
def lab(_eight_hosts):
    yield _eight_hosts
    _eight_hosts.end_user_processes()


@pytest.fixture
def links(lab):
    with Links(lab) as shaped:
        yield shaped


@pytest.fixture
def site(lab):
    return Project(Path(tempfile.mkdtemp(dir=lab.shared)), lab)
