"""The ways in which Slurm ends a job.

slurmctld looks at time limits only twice a minute, and holds a requeued job back for a while. So
all the cases are started together, each in a job of its own, and each test waits for its own.
"""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from lab.machine import wait_for
from project import Project, finish

# In its first attempt, the run with n=2 lasts until something ends it.
JOB = """
import os, pathlib, signal, sys, time
saved = pathlib.Path(os.environ["MUSTER_RUN_DIR"], "checkpoint")
def save(*_):
    saved.write_text("saved")
    sys.exit(0)
signal.signal(signal.SIGUSR1, save)
print("job", os.environ["SLURM_JOB_ID"], saved.exists())
if sys.argv[1] == "2" and os.environ["MUSTER_ATTEMPT"] == "0":
    pathlib.Path("job.tmp").write_text(os.environ["SLURM_JOB_ID"])
    os.rename("job.tmp", "job")
    time.sleep(200)
"""
SHORTEN = "scontrol update job={job} EndTime=now+1"
CASES = {
    "scancel": ("scancel {job}", {"resubmit": 2}),
    "limit": (SHORTEN, {}),
    "resubmit": (SHORTEN, {"resubmit": 1}),
    "signal": (
        "scontrol update job={job} TimeLimit=5",
        {"resubmit": 1, "slurm": {"signal": "USR1@300", "time": "1h"}},
    ),
    "requeue": ("scontrol requeue {job}", {}),
    "lost": ("scancel --signal=KILL {job}.0", {"resubmit": 1}),  # the node's agent, not the job
}


def new_site(slurm):
    site = Project(Path(tempfile.mkdtemp(dir=slurm.lab.shared)), slurm.lab)
    site.write("cluster.yaml", "slurm: {memory: 400M}")
    return site


def outgrow_memory(slurm):
    """Slurm itself measures and ends it. The kernel is not involved."""
    site = new_site(slurm)
    site.write("job.py", "import time\ndata = b'x' * (450 << 20)\ntime.sleep(100)")
    site.experiment(run="python job.py", slurm={"options": ["--acctg-freq=task=1"]})
    return site.run("--json", status=1).runs[0]


def stage(slurm, action, keys):
    """Start it with nobody logged in, do `action` to its job, and wait for the end."""
    site = new_site(slurm)
    site.write("job.py", JOB)
    hook = "echo $MUSTER_STATUS >> hook"
    site.experiment(run="python job.py {{ n }}", sweep={"n": [1, 2, 3]}, on_finish=hook, **keys)
    site.run("--detach")
    wait_for((site.folder / "job").exists, 90, "the second run")
    slurm.admin(action.format(job=(site.folder / "job").read_text()))
    wait_for((site.folder / "hook").exists, 150, "the experiment's end")
    return site


@pytest.fixture(scope="module")
def ended(_standing_slurm):
    with ThreadPoolExecutor(len(CASES) + 1) as pool:
        sites = {name: pool.submit(stage, _standing_slurm, *case) for name, case in CASES.items()}
        sites["memory"] = pool.submit(outgrow_memory, _standing_slurm)
    return lambda name: sites[name].result()


def outcome(site, status):
    runs = site.muster("status", site.out, "--json", status=status).runs
    assert [row["status"] for row in site.rows()] == [run["status"] for run in runs]
    return runs, [(run["status"], run["attempts"]) for run in runs]


def test_scancel_is_final(ended):
    _, statuses = outcome(ended("scancel"), 1)
    assert statuses == [("ok", 1), ("cancelled", 1), ("cancelled", 0)]
    assert (ended("scancel").folder / "hook").read_text() == "cancelled\n"


def test_a_time_limit_is_a_timeout(ended):
    runs, statuses = outcome(ended("limit"), 1)
    assert statuses == [("ok", 1), ("timeout", 1), ("timeout", 0)]
    assert runs[1]["failure"]["cause"] == "timeout"


@pytest.mark.parametrize("case", ["resubmit", "signal", "requeue", "lost"])
def test_the_unfinished_runs_go_on(ended, case):
    site = ended(case)
    runs, statuses = outcome(site, 0)
    assert statuses == [("ok", 1), ("ok", 2), ("ok", 1)]
    before, after = (site.log(runs[1]["id"], attempt=n).read_text().split() for n in (0, 1))
    assert (before[1] == after[1]) == (case == "requeue")
    assert after[2] == str(case == "signal")
    cause = site.record(runs[1]["id"])["attempts"][0]["failure"]["cause"]
    assert cause == {"requeue": "preempted", "lost": "host-lost"}.get(case, "timeout")
    assert (site.folder / "hook").read_text() == "ok\n"


def test_outgrowing_the_memory_is_named(ended):
    failure = ended("memory")["failure"]
    assert failure["cause"] == "out-of-memory" and "slurm.memory" in failure["advice"]


def test_nothing_is_left_running(ended, slurm):
    wait_for(lambda: not slurm.jobs(), what="an empty queue")
    assert not slurm.lab.job_processes(*slurm.nodes)


def test_pre_emption_is_named(slurm, site):
    site.write("job.py", JOB)
    site.experiment(run="python job.py 2")
    process = site.start("run", "experiment.yaml", "--json")
    wait_for((site.folder / "job").exists, 60)
    slurm.admin("sbatch -p urgent -N3 --exclusive -o /dev/null --wrap true")
    (run,) = finish(process, 1).runs
    assert (run["status"], run["failure"]["cause"]) == ("failed", "preempted")
