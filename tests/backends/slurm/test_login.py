"""Submitting from a laptop: the lab's controller has files that the cluster does not see."""

import os
import signal
import tempfile
import venv
from pathlib import Path

import pytest

from lab.machine import wait_for
from project import Project, finish

OUT = "results/experiment"
JOB = """
echo "waiting in $PWD with ${#A_TOKEN}"
until [ -e "$1/go" ]; do sleep 0.05; done
echo score=$WORLD_SIZE
echo kept > "$MUSTER_RUN_DIR/notes.txt"; echo large > "$MUSTER_RUN_DIR/checkpoint"
"""


@pytest.fixture
def laptop(slurm, site):
    """The cluster's Python has no packages at all."""
    laptop = Project(Path(tempfile.mkdtemp(dir=slurm.lab.private)), slurm.lab)
    bare = slurm.lab.shared / "bare-python"
    venv.create(bare, symlinks=True)
    python = bare / "bin/python3"
    laptop.write("cluster.yaml", f"slurm: {{login: n4, python: {python}}}\nstorage: {site.folder}")
    laptop.write("job.sh", JOB)
    laptop.experiment(
        run=f"bash job.sh {site.folder}",
        before=[{"run": "echo fetching the data", "on": "login"}],
        nodes=2,
        pass_env=["A_TOKEN"],
        collect=["*.txt"],
        metrics={"score": r"score=(\S+)"},
    )
    return laptop


def start(laptop):
    process = laptop.start("run", "experiment.yaml", "--json", env={"A_TOKEN": "hush-hush"})
    assert any("| waiting in" in line and "code with 9" in line for line in process.stderr)
    return process


def test_code_goes_there_and_results_come_back(slurm, site, laptop):
    before = slurm.jobs("all").keys()
    first = start(laptop)
    os.kill(first.inner, signal.SIGKILL)
    first.wait()
    state = laptop.muster("status", OUT, "--json").json
    assert state["controller"] == "running"
    assert "waiting in" in site.muster("logs", state["remote"], "--rank", "1").out

    second = start(laptop)
    site.write("go", "")
    (run,) = finish(second).runs
    assert (run["status"], run["attempts"], run["metrics"]) == ("ok", 1, {"score": 2})
    assert len(slurm.jobs("all").keys() - before) == 1
    assert laptop.rows()[0]["score"] == "2" and (laptop.out / "report.html").exists()
    assert "score=2" in laptop.log(run["id"], 1).read_text()
    assert os.listdir(laptop.out / "runs" / run["id"] / "work") == ["notes.txt"]

    laptop.write("job.sh", "echo score=5")
    assert laptop.run("--json", env={"A_TOKEN": "x"}).runs[0]["metrics"] == {"score": 5}


def test_ctrl_c_on_the_laptop_cancels_the_job(slurm, laptop):
    process = start(laptop)
    os.kill(process.inner, signal.SIGINT)
    assert finish(process, 130).runs[0]["status"] == "cancelled"
    assert not slurm.jobs()
    wait_for(lambda: not slurm.lab.job_processes(), what="the login node to be left clean")


def test_refusals_reach_the_laptop(slurm, laptop):
    env = {"A_TOKEN": "x"}
    done = laptop.run("--set", ".slurm.partition=nonesuch", status=2, env=env)
    assert "invalid partition specified" in done.err
    assert (
        "has no /no/python"
        in laptop.run("--set", ".slurm.python=/no/python", status=1, env=env).err
    )
