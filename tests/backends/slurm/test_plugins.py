"""The plug-in is in a folder that only the lab's controller has."""

import tempfile
from pathlib import Path

import pytest

from plugged import TICKS, install
from project import Project


@pytest.mark.parametrize("login", [False, True], ids=["from the cluster", "from a laptop"])
def test_a_job_reads_logs_with_the_users_format(slurm, site, login):
    laptop = Project(Path(tempfile.mkdtemp(dir=slurm.lab.private)), slurm.lab)
    laptop.write("cluster.yaml", f"slurm: {{login: n4}}\nstorage: {site.folder}")
    project, env = laptop if login else site, install(laptop, checks="\nbios.quick = True\n")
    project.experiment(run=TICKS, nodes=1)
    done = project.run("--json", "--verbose", env=env)
    assert done.runs[0]["metrics"]["step_time_ms"] == 20 and "the BIOS is" in done.err
    (log,) = site.folder.glob("**/jobs/*/*/debug.log")
    assert ": call 1" in log.read_text()
