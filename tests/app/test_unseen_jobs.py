"""A Slurm job that squeue does not list, with stand-ins for two clusters that share a home."""

import os
import sys

import pytest

from muster.store import lock
from muster.store.files import Store

STAND_IN = f"""#!{sys.executable} -IS
import os, pathlib, sys
name, home = os.path.basename(sys.argv[0]), pathlib.Path(os.environ["CLUSTER"])
jobs = {{p.name[4:]: p.read_text() for p in home.glob("job-*")}}
def told(what):
    return (home / what).read_text() if (home / what).exists() else ""
if name == "sbatch":
    job = 7 + len(told("submitted"))
    (home / "submitted").write_text(told("submitted") + "x")
    (home / f"job-{{job}}").write_text(os.path.dirname(sys.argv[-1]))
    print(f"{{job}}{{told('suffix')}}")
elif name == "squeue" and not told("blind"):
    for job, folder in jobs.items():
        print(f"{{job}}|PENDING|N/A||Priority|{{folder}}")
elif name == "scancel":
    for job in sys.argv[2:]:
        (home / f"job-{{job}}").unlink()
elif sys.argv[1:] == ["show", "config"]:
    print(told("config"))
elif name == "scontrol" and sys.argv[-1] in jobs:
    print(f"JobId=7\\n   JobState=PENDING\\n   WorkDir={{jobs[sys.argv[-1]]}}")
elif name == "scontrol":
    sys.exit("slurm_load_jobs error: Invalid job id specified")
elif name in ("sacct", "sinfo"):
    print(told(name))
"""


class Cluster:
    def __init__(self, project, name, controller):
        self.project = project
        self.home = project.folder.parent / f"{project.folder.name}-{controller}"
        self.home.mkdir()
        self.tell("config", f"ClusterName = {name}\nSlurmctldHost[0] = {controller}(10.0.0.1)")
        for command in ("sbatch", "squeue", "scancel", "scontrol", "sacct", "sinfo"):
            self.tell(command + "-bin", STAND_IN)
            (self.home / "bin").mkdir(exist_ok=True)
            (self.home / f"{command}-bin").rename(self.home / "bin" / command).chmod(0o755)
        self.env = {"CLUSTER": str(self.home), "PATH": f"{self.home}/bin:{os.environ['PATH']}"}

    def tell(self, what, text):
        (self.home / what).write_text(text)

    def jobs(self):
        return sorted(path.name for path in self.home.glob("job-*"))

    def purge(self):
        (self.home / "job-7").unlink()

    def submit(self, status=0):
        return self.project.run("--detach", status=status, env=self.env)

    def ask(self, command, *flags, status=0):
        return self.project.muster(command, self.project.out, *flags, status=status, env=self.env)

    def state(self, status=0):
        found = self.ask("status", "--json", status=status).json
        return found["controller"], found["runs"][0]["status"]


@pytest.fixture
def wice(project):
    """With job 7 in its queue."""
    project.experiment(run="true", slurm={"partition": "main"})
    cluster = Cluster(project, "wice", "ctl1")
    cluster.submit()
    return cluster


@pytest.fixture
def folder(project, wice):
    return next(project.out.glob("jobs/*/*/open")).parent


@pytest.mark.parametrize("name", ["genius", "wice"])
def test_another_cluster_leaves_the_job_alone_and_says_where_it_is(project, wice, name):
    other = Cluster(project, name, "ctl2")
    other.tell("sacct", "7|COMPLETED|/somebody/else")
    assert other.state() == ("unknown", "queued")
    for done in (other.ask("status"), other.ask("cancel", status=1), other.submit(status=2)):
        assert "job 7 went to cluster wice (slurmctld on ctl1" in done.text
    project.experiment(run="true")
    assert "cluster wice" in project.run(status=2, env=other.env).err
    assert other.jobs() == []
    assert wice.state() == ("queued", "queued")
    wice.ask("cancel")
    assert wice.jobs() == []


def test_a_machine_without_slurm_starts_nothing_in_the_folder(project, wice):
    project.experiment(run="true")
    assert "cluster wice" in project.run(status=2, env={"PATH": "/nowhere"}).err


def test_a_job_that_only_squeue_misses_has_not_ended(wice):
    wice.tell("blind", "yes")
    assert wice.state() == ("unknown", "queued")
    assert "is pending on cluster wice" in wice.submit(status=2).err


def test_a_job_that_sbatch_sent_elsewhere_is_known_to_be_there(project):
    project.experiment(run="true", slurm={"partition": "main"})
    cluster = Cluster(project, "wice", "ctl1")
    cluster.tell("suffix", ";genius")
    cluster.submit()
    cluster.purge()
    assert "went to cluster genius" in cluster.ask("status").out


@pytest.mark.parametrize(
    ("accounted", "status"), [("", "cancelled"), ("TIMEOUT", "timeout"), ("RUNNING", "cancelled")]
)
def test_a_job_that_its_own_cluster_has_purged_has_ended(wice, folder, accounted, status):
    wice.purge()
    wice.tell("sacct", f"7|{accounted}|{folder}" if accounted else "")
    assert wice.state(status=1) == ("finished", status)
    wice.submit()
    assert wice.jobs() == ["job-8"]


def test_a_controller_that_is_alive_outweighs_the_queue(project, wice, folder):
    wice.purge()
    store = Store(folder)
    with lock.claim(store):
        assert wice.state() == ("unknown", "queued")


@pytest.mark.parametrize("sign", ["sacct", "log", "node"])
def test_with_no_cluster_recorded_it_takes_a_sign_of_the_end(wice, folder, sign):
    (folder / "cluster.json").unlink()
    wice.purge()
    (folder / ".muster-lock").write_text("pid 5 on n1\n0123\n")
    wice.tell("sacct", "7|COMPLETED|/somebody/else")
    wice.tell("sinfo", "m1 m1")
    assert wice.state() == ("unknown", "queued")
    if sign == "log":
        (folder / "slurm-7.out").write_text("*** JOB 7 ON n1 CANCELLED AT 12:00 ***\n")
    elif sign == "sacct":
        wice.tell("sacct", f"7|CANCELLED by 5|{folder}")
    else:
        wice.tell("sinfo", "n1 n1")
    assert wice.state(status=1) == ("finished", "cancelled")


def test_on_finish_runs_although_the_tables_cannot_be_written(project):
    hook = "echo $MUSTER_STATUS >> hook"
    project.experiment(run="true", slurm={"partition": "main"}, on_finish=hook)
    cluster = Cluster(project, "wice", "ctl1")
    cluster.submit()
    (project.out / "report.html").mkdir()
    assert "report.html" in cluster.ask("cancel", status=1).err
    assert (project.folder / "hook").read_text() == "cancelled\n"


def test_a_job_that_is_given_up_frees_the_folder_and_does_nothing_if_it_starts(
    project, wice, folder
):
    other = Cluster(project, "genius", "ctl2")
    assert "--force" in other.ask("cancel", status=1).err
    other.ask("cancel", "--force")
    other.submit()
    assert other.jobs() == ["job-7"]
    script = f"SLURM_JOB_ID=7 bash {folder}/job.sbatch"
    with os.popen(script) as job:
        assert "was given up" in job.read()
    assert other.state() == ("queued", "queued")
