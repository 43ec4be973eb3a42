"""The ways in which Slurm ends a job. By its name this file comes last, when they have ended."""

import concurrent.futures

import pytest

from backends.slurm.endings import JOB
from lab.machine import wait_for
from project import finish


@pytest.fixture
def ended(endings):
    return lambda name: endings[1][name].result()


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


def test_nothing_is_left_running(endings):
    slurm, cases = endings
    concurrent.futures.wait(cases.values())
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
