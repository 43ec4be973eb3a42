"""The two backends that docs/backends.md prints, installed as it says."""

import re

import pytest

from backends import suite
from lab.machine import REPOSITORY
from project import Project

PAGE = (REPOSITORY / "docs/backends.md").read_text()
CLUSTERS = ["rooms: {under: ../rooms, count: 2}", "spool: {jobs: ../spool}"]


@pytest.fixture
def site(tmp_path):
    site, entries = Project(tmp_path / "site"), "[muster.backends]\n"
    for name, text in re.findall(r"(?s)```python\n# muster_(\w+)\.py\n(.*?)```", PAGE):
        site.write(f"muster_{name}.py", text)
        entries += f"{name} = muster_{name}:BACKEND\n"
    site.write("guide-1.dist-info/METADATA", "Name: guide\nVersion: 1\n")
    site.write("guide-1.dist-info/entry_points.txt", entries)
    return site


@pytest.fixture
def place(tmp_path, site):
    env = {"PYTHONPATH": str(site.folder), "HOME": str(tmp_path)}
    return suite.Place(Project(tmp_path / "work"), env)


@pytest.mark.parametrize("cluster", CLUSTERS, ids=["rooms", "spool"])
def test_the_example_runs_and_cancels(place, cluster):
    place.project.write("cluster.yaml", cluster)
    suite.BackendSuite().test_a_run_gives_its_output_and_files_and_is_reused(place)
    suite.BackendSuite().test_cancelling_ends_every_rank(place)


def test_a_backend_that_does_not_load_is_named(place, site):
    site.write("muster_spool.py", "import not_installed")
    place.write("true")
    assert 'the backend "spool" (muster_spool:BACKEND) does not load' in place.run(status=2).err
