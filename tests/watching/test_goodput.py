import re

import pytest

from muster.core.record import Attempt
from muster.core.watching import Pace
from muster.results.goodput import Work, kept_work, time_spent
from muster.results.sheet import Sheet

# Like a training that saves every 10 steps, on a host that fails at a step for each attempt.
PROGRAM = """
    import os, pathlib, time
    saved = pathlib.Path(os.environ["MUSTER_RUN_DIR"], "saved")
    crash = [17, 34, None][int(os.environ["MUSTER_ATTEMPT"])]
    for step in range(int(saved.read_text()) + 1 if saved.exists() else 1, 51):
        time.sleep(0.04)
        print(f"step={step} loss=1.0 step_time_ms=40")
        if step % 10 == 0:
            saved.write_text(str(step))
        if step == crash:
            os.kill(os.getpid(), 9)
"""


def sheet(steps, ms=None):
    found = Sheet("muster")
    for step in steps:
        found.add_step({"step": float(step), **({"step_time_ms": float(ms)} if ms else {})})
    return found


def test_each_line_stands_for_the_steps_since_the_one_before():
    assert kept_work(sheet([10, 20, 30], 500)) == Work(10, 30, 10, 15)
    assert kept_work(sheet([1, 10, 20, 30], 500)).seconds == 15
    assert kept_work(sheet([0, 0, 1, 1, 2, 2], 500)).seconds == 1.5
    assert kept_work(sheet([5001, 5002], 500)).seconds == 1  # it went on from elsewhere
    assert kept_work(sheet([1, 2])).seconds is None
    many = kept_work(sheet(range(10, 1_500_001, 10), 500))  # more than are sorted for a median
    assert many == Work(10, 1_500_000, 10, 750_000)


@pytest.mark.parametrize("logged", [200, None])
def test_all_of_the_time_is_accounted_for(logged):
    attempts = [
        Attempt(0, "", 150, pace=Pace(10, 25, 130, 145)),
        Attempt(1, "", 12, waited=3),
        Attempt(2, "", 127, pace=Pace(110, 35, 200, 125), waited=8),
    ]
    spent = time_spent(attempts, Work(10, 200, 10, logged), {"0": [10, 130], "2": [110, 200]})
    assert spent == {"kept": 200, "redone": 30, "start": 52, "between": 0, "end": 7, "waiting": 11}


def test_what_cannot_be_known_is_left_out():
    assert time_spent([Attempt(0, "", 10)], None, {}) == {}
    assert time_spent([Attempt(0, "", 10)], Work(1, 100, 1, None), {}) == {}
    assert time_spent([Attempt(0, "", 10)], Work(1, 100, 1, 100), {}) == {}
    killed = [Attempt(0, ""), Attempt(1, "", 100)]
    assert time_spent(killed, Work(1, 20, 1, 20), {"0": [1, 10], "1": [11, 20]}) == {}


def test_steps_that_were_done_again_do_not_count(project):
    project.write("steps.py", PROGRAM)
    project.experiment(cluster={"local": 1}, run="python steps.py", retries=2)
    (run,) = project.run("--json").runs
    attempts = project.record(run["id"])["attempts"]
    total = sum(attempt["seconds"] + attempt["waited"] for attempt in attempts)
    assert run["goodput"] == pytest.approx(50 * 0.04 / total, abs=0.001)
    assert run["time_spent"]["redone"] > 0 and attempts[2]["waited"] > 0
    assert "steps that were done again" in (project.out / "report.html").read_text()


@pytest.mark.slow
def test_a_training_with_faults_and_spares_agrees_with_its_logs(train, project):
    """The run's time is taken from outside: from its first file to its last."""
    arguments = "ddp --steps 400 --save-every 25 --crash-at 90 160 240 340"
    (run,) = train(arguments, nodes=2, spares=2, retries=4).runs
    kept = {}
    for attempt in range(run["attempts"]):
        log = project.log(run["id"], attempt=attempt)
        kept |= re.findall(r"step=(\d+) .*step_time_ms=([\d.]+)", log.read_text())
    began = (project.log(run["id"]).with_name("hostfile")).stat().st_mtime
    ended = (log.parents[1] / "findings.json").stat().st_mtime
    assert run["attempts"] == 5 and len(kept) == 400
    by_the_logs = sum(map(float, kept.values())) / 1000 / (ended - began)
    print(f"goodput {run['goodput']}, by the logs {by_the_logs:.4f}; {run['time_spent']}")
    assert run["goodput"] == pytest.approx(by_the_logs, rel=0.02)
    assert len({h["name"] for a in project.record(run["id"])["attempts"] for h in a["hosts"]}) > 2
