"""After Slurm's SIGTERM the ranks have the site's KillWait, or its GraceTime, to save."""

import pytest

from backends.slurm.endings import SHORTEN, new_site
from lab import Lab
from lab.machine import wait_for
from lab.slurm import Slurm, need_slurm
from project import finish

# Rank 0 dies at once. The others take longer to save than anything in Muster would wait.
SAVES_SLOWLY = """
import os, pathlib, signal, sys, time
rank = os.environ["RANK"]
def save(*_):
    print("saving")
    time.sleep(7)
    pathlib.Path(f"saved-{rank}").touch()
    print("saved")
    sys.exit(0)
if rank != "0":
    signal.signal(signal.SIGTERM, save)
pathlib.Path(f"started-{rank}").touch()
time.sleep(200)
"""


@pytest.fixture(scope="module")
def _cluster(lab_available):
    need_slurm()
    with Lab(hosts=2) as lab:
        yield Slurm(lab, settings="KillWait=30")


@pytest.fixture
def patient(_cluster):
    yield _cluster
    _cluster.clear()


def start(slurm, **keys):
    site = new_site(slurm)
    site.write("job.py", SAVES_SLOWLY)
    site.experiment(run="python job.py; true", nodes=2, **keys)
    return site


def started(slurm, site):
    wait_for(lambda: len(list(site.folder.glob("started-*"))) == 2, 90, "the ranks")
    (job,) = slurm.jobs("R")
    return job


@pytest.mark.parametrize(
    ("action", "status", "launcher"),
    [
        ("scancel {job}", "cancelled", "torch"),
        ("scancel {job}", "cancelled", "torchrun"),
        (SHORTEN, "timeout", "torch"),
    ],
)
def test_the_ranks_finish_their_save(patient, action, status, launcher):
    site = start(patient, launcher=launcher)
    if launcher == "torchrun":
        site.experiment(run="python job.py", nodes=2, launcher=launcher)
    process = site.start("run", "experiment.yaml", "--json")
    patient.admin(action.format(job=started(patient, site)))
    (run,) = finish(process, 1).runs
    assert run["status"] == status
    assert (site.folder / "saved-1").exists()
    assert site.log(run["id"], rank=1).read_text().split()[-2:] == ["saving", "saved"]
    assert not patient.lab.job_processes(*patient.nodes)


def test_they_do_in_the_grace_time_of_a_pre_emption(patient):
    patient.admin("scontrol update partition=main GraceTime=12")
    site = start(patient)
    site.run("--detach")
    started(patient, site)
    patient.admin("sbatch -p urgent -N2 --exclusive -o /dev/null --wrap true")
    wait_for(lambda: not patient.jobs(), 90, "an empty queue")
    assert (site.folder / "saved-1").exists()
    (run,) = site.muster("status", site.out, "--json", status=1).runs
    assert (run["failure"]["cause"], run["attempts"]) == ("preempted", 1)


def test_they_do_in_an_allocation_of_the_users_own(patient):
    site = start(patient)
    process = patient.salloc("-N2", "run", "experiment.yaml", cwd=site.folder)
    patient.admin(f"scancel {started(patient, site)}")
    process.communicate(timeout=60)
    wait_for(lambda: not patient.jobs(), 60, "an empty queue")
    assert (site.folder / "saved-1").exists()
