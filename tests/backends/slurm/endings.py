"""Jobs that Slurm ends, each in its own way.

slurmctld looks at time limits only twice a minute, and holds a requeued job back for a while. So
they all start together on a cluster of their own, and wait there while the other tests run.
"""

import contextlib
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lab import Lab
from lab.machine import wait_for
from lab.slurm import Slurm
from project import Project

# Slurm then ends a job that outgrows its --mem, with no cgroup.
_WATCH_MEMORY = "JobAcctGatherType=jobacct_gather/linux\nJobAcctGatherParams=OverMemoryKill"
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


@contextlib.contextmanager
def under_way():
    """The cluster, and a future for each case."""
    with Lab(hosts=3) as lab, ThreadPoolExecutor(len(CASES) + 1) as pool:
        slurm = Slurm(lab, settings=_WATCH_MEMORY)
        cases = {name: pool.submit(stage, slurm, *case) for name, case in CASES.items()}
        yield slurm, cases | {"memory": pool.submit(outgrow_memory, slurm)}
