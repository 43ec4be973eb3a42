"""The same command again: what is reused, and what survives a killed controller."""

import csv
import json
import random
import time

from lab.machine import wait_for
from muster.store.folder import read_folder
from project import commit_all, finish


def starts(project):
    path = project.folder / "starts"
    return path.read_text().split() if path.exists() else []


def test_finished_runs_are_reused_until_the_code_changes(project):
    project.write(
        "job.sh", "echo $1 >>starts; echo a=$1 b=5; [ $1 != 2 ] || [ $MUSTER_ATTEMPT = 1 ]"
    )
    keys = {"run": "sh job.sh {{ n }}", "sweep": {"n": [1, 2]}}
    project.experiment(**keys, metrics={"a": r"a=(\S+)"})
    project.run(status=1)

    project.experiment(**keys, metrics={"b": r"b=(\S+)"})
    done = project.run("--json")
    assert starts(project) == ["1", "2", "2"]
    assert "1 finished run reused" in done.err
    assert [(run["attempts"], run["metrics"]) for run in done.runs] == [
        (1, {"b": 5}),
        (2, {"b": 5}),
    ]

    project.write("job.sh", "echo new$1 >>starts; echo b=6")
    assert "job.sh" in project.run().err
    assert starts(project)[3:] == ["new1", "new2"]
    assert len(list(project.out.glob("superseded/*/run.json"))) == 2
    project.run("--fresh")
    assert len(starts(project)) == 7


def test_a_checkout_that_the_run_made_is_no_change(project):
    project.experiment(run="echo x >>starts; git init -q lib; cd lib; touch a.py; git add a.py")
    commit_all(project.folder)
    project.run()
    assert "1 finished run reused" in project.run().err
    assert starts(project) == ["x"]


def test_a_second_controller_is_refused(project):
    project.experiment(run="touch up; until [ -e go ]; do sleep .02; done")
    first = project.start("run", "experiment.yaml")
    wait_for((project.folder / "up").exists)
    assert f"another controller (pid {first.pid}" in project.run(status=2).err
    project.write("go", "")
    finish(first)


def test_a_folder_of_other_results_is_not_overwritten(project):
    project.experiment(run="true")
    mine = project.write("mine/results.csv", "a,b\n")
    assert "not written by Muster" in project.run("--out", "mine", status=2).err
    assert mine.read_text() == "a,b\n"


def test_kill_9_at_any_moment_loses_nothing(project):
    project.experiment(run="echo {{ n }} >>starts", sweep={"n": list(range(24))})
    chance, finished = random.Random(1), {}
    for _ in range(6):
        before = len(starts(project))
        process = project.start("run", "experiment.yaml")
        wait_for(lambda: len(starts(project)) > before or process.poll() is not None)  # noqa: B023
        time.sleep(chance.uniform(0, 0.15))
        process.kill()
        process.communicate()
        records = [json.loads(path.read_text()) for path in project.out.glob("runs/*/run.json")]
        now = {r["id"]: r["attempts"] for r in records if r["status"] == "ok"}
        assert finished.items() <= now.items()
        finished = now
        with (project.out / "results.csv").open() as file:
            assert len(list(csv.reader(file))) == 25
    runs = project.run("--json").runs
    assert {run["status"] for run in runs} == {"ok"}
    assert all(project.record(name)["attempts"] == attempts for name, attempts in finished.items())
    assert not list(project.out.glob("runs/*/.*tmp")) + list(project.out.glob(".*tmp"))


def test_results_of_the_old_code_do_not_count_after_an_interrupt(project):
    project.write("job.sh", "echo a=1")
    project.experiment(run="sh job.sh", sweep={"n": [1, 2]}, metrics={"a": r"a=(\S+)"})
    project.run()
    project.write("job.sh", "touch up; sleep 60")
    process = project.start("run", "experiment.yaml")
    wait_for((project.folder / "up").exists)
    process.terminate()
    finish(process, 130)
    runs = project.muster("status", project.out, "--json", status=1).runs
    assert [(run["status"], run["metrics"]) for run in runs] == [("cancelled", {}), ("pending", {})]
    assert [record.status for record in read_folder(project.out).records][1] == "pending"

    project.write("job.sh", "echo a=1")
    said = project.run().err
    assert "1 finished run reused" in said
    assert "job.sh changed, and the run went on" in project.rows()[0]["warnings"]
    assert [record.status for record in read_folder(project.out).records] == ["ok", "ok"]


def test_code_in_a_workdir_under_the_home_counts(project, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / "code").mkdir()
    project.experiment(run="sh job.sh", workdir="~/code")
    for word in ("old", "new"):
        (home / "code/job.sh").write_text(f"echo {word}")
        (run,) = project.run("--json", env={"HOME": str(home)}).runs
        assert project.log(run["id"]).read_text() == f"{word}\n"


def test_on_finish_runs_when_the_results_cannot_be_written(project):
    project.experiment(
        run=f"until [ -e go ]; do sleep .02; done; mkdir {project.out}/report.html",
        on_finish="echo $MUSTER_STATUS >say",
    )
    go = project.write("go", "")
    assert "cannot go on" in project.run(status=1).err
    assert (project.folder / "say").read_text() == "failed\n"

    (project.out / "report.html").rmdir()
    go.unlink()
    project.run("--fresh", "--detach")
    go.touch()
    log = project.out / "controller.log"
    wait_for(lambda: "cannot go on" in log.read_text())
    assert "Traceback" not in log.read_text()
