"""The steps before and after a run."""

import os
import shutil
import signal

import pytest

from lab.machine import wait_for
from muster import dry_run
from muster.core.errors import InputError
from project import finish

NOTE = 'echo "{} ${{MUSTER_HOST#local}}" >>trace'


@pytest.fixture(autouse=True)
def _own_home(tmp_path, monkeypatch):
    """It holds the marks of `once`."""
    monkeypatch.setenv("HOME", str(tmp_path / "home"))


def trace(project):
    return (project.folder / "trace").read_text().replace(os.uname().nodename, "here").splitlines()


def test_steps_run_in_order_each_in_its_place(project):
    project.experiment(
        cluster={"local": 2},
        env={"WORD": "it's"},
        before=[
            {"run": NOTE.format("login"), "on": "login"},
            {"run": NOTE.format("each") + "; echo $WORD $NODE_RANK/$NNODES", "on": "each"},
            {"run": NOTE.format("middle"), "on": "controller"},
            NOTE.format("first") + "; echo 7 >{{ run_dir }}/data",
        ],
        run="[ $RANK = 1 ] || " + NOTE.format("job"),
        after=[
            "cat {{ run_dir }}/data >>trace; echo score=9",
            {"run": NOTE.format("end"), "on": "controller"},
        ],
        metrics={"score": r"score=(\d+)"},
    )
    (run,) = project.run("--json").runs
    assert run["metrics"] == {"score": 9}
    lines = trace(project)
    assert sorted(lines[1:3]) == ["each 0", "each 1"]
    assert lines[:1] + lines[3:] == [
        "login here",
        "middle here",
        "first 0",
        "job 0",
        "7",
        "end here",
    ]
    assert (project.log(run["id"]).parent / "before-2/rank-1.log").read_text() == "it's 1/2\n"


def test_once_is_until_it_has_succeeded_for_that_text_and_host(project):
    def experiment(word):
        step = f"{NOTE.format(word)}; [ $NODE_RANK = 0 -o -e mended ] || {{ sleep 0.5; false; }}"
        steps = [{"run": step, "on": "each", "once": True}]
        project.experiment(cluster={"local": 2}, before=steps, run=":", sweep={"n": [1]})

    experiment("a")
    failure = project.run("--json", status=1).runs[0]["failure"]
    assert (failure["cause"], failure["host"]) == ("environment", "local1")
    assert "before-1 (experiment.yaml:7)" in failure["message"]
    project.write("mended", "")
    done = project.run("--set", "n=2,3,4", "--out", "elsewhere")
    assert sorted(trace(project)) == ["a 0", "a 1", "a 1"]
    assert done.err.count("Skipping step before-1") == 1
    experiment("b")
    project.run()
    assert sorted(trace(project))[3:] == ["b 0", "b 1"]


def test_once_is_again_in_a_folder_that_starts_empty(project):
    steps = ["touch built", "touch {{ run_dir }}/a", "touch $MUSTER_RUN_DIR/b"]
    project.experiment(
        sync=True,
        before=[{"run": step, "once": True} for step in steps],
        run="ls built {{ run_dir }}/a {{ run_dir }}/b",
        repeat=2,
    )
    assert project.run().err.count("Running step before-1") == 1
    assert "Running step before-1" not in project.run("--fresh").err
    shutil.rmtree(project.out)
    project.run()


def test_a_step_creates_the_environment(project):
    make = {"run": "python3 -m venv --without-pip env", "once": True}
    project.experiment(venv="env", before=[make], run="command -v python")
    failure = project.run("--json", status=1).runs[0]["failure"]
    assert "experiment.yaml:2 (venv)" in failure["message"]
    assert "activate: false" in failure["advice"]
    project.experiment(venv="env", before=[make | {"activate": False}], run="command -v python")
    (run,) = project.run("--json").runs
    assert project.log(run["id"]).read_text() == f"{project.folder}/env/bin/python\n"


def test_after_a_failure_only_some_steps_run_and_they_hide_nothing(project):
    project.experiment(
        run="python -c 1/0",
        after=["echo plain >>trace", {"run": "echo $MUSTER_STATUS >>trace; false", "always": True}],
    )
    done = project.run("--json", status=1)
    assert done.runs[0]["failure"]["cause"] == "exception"
    assert trace(project) == ["failed"]
    assert "Warning: step after-2" in done.err


def test_a_step_that_fails_or_overstays_fails_the_run_and_keeps_its_secrets(project):
    project.experiment(
        pass_env=["MY_TOKEN"],
        run="echo step=1 loss=2.5",
        retries=1,
        variants={
            "fails": {"after": ["echo refused $MY_TOKEN; exit 4"]},
            "waits": {"before": [{"run": "sleep 60", "timeout": "0.2s"}]},
        },
    )
    fails, waits = project.run("--json", status=1, env={"MY_TOKEN": "hunter22"}).runs
    assert (fails["attempts"], fails["metrics"]["loss"]) == (1, 2.5)
    assert "exited with 4" in fails["failure"]["message"]
    assert project.record(fails["id"])["failure"]["lines"] == ["refused <secret>"]
    assert "timeout" in waits["failure"]["message"]


def test_ctrl_c_ends_a_step(project):
    project.experiment(before=[{"run": "echo $$ >pid; sleep 60", "once": True}], run="touch ran")
    process, pid = project.start("run", "experiment.yaml", "--json"), project.folder / "pid"
    wait_for(lambda: pid.exists() and pid.read_text())
    process.send_signal(signal.SIGINT)
    assert finish(process, 130).runs[0]["status"] == "cancelled"
    assert not os.path.exists(f"/proc/{pid.read_text().strip()}")
    assert not (project.folder / "ran").exists()


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("before: ['']", "empty"),
        ("before: [{run: ls, on: eech}]", '"each"'),
        ("before: [{run: ls, always: true}]", "`always` is for"),
        ("after: [{run: ls, on: login}]", "on: controller"),
        ("before: [ls, {run: ls, on: login}]", "Put them first"),
    ],
)
def test_bad_steps(project, keys, words):
    project.experiment(f"cluster: {{slurm: {{partition: p}}}}\nrun: ls\n{keys}\n")
    with pytest.raises(InputError, match=f"experiment.yaml:3.*{words}"):
        dry_run(project.folder / "experiment.yaml", out=project.out)


def test_what_a_step_makes_on_the_nodes_stays_there_and_is_collected(unshared):
    unshared.write("build.sh", "echo built >>kernels")
    unshared.experiment(
        sync=True,
        before=[{"run": "sh build.sh; echo done", "on": "each", "once": True}],
        sweep={"n": [1, 2]},
        run="cat kernels",
        after=[
            "echo {{ n }} >{{ run_dir }}/sum.txt",
            {"run": "cat {{ run_dir }}/sum.txt >>trace", "on": "controller"},
        ],
        collect=["sum.txt"],
    )
    first, second = unshared.run("--json", "-w", "n1,n2").runs
    assert unshared.log(second["id"], 1).read_text() == "built\n"
    assert (unshared.log(first["id"]).parent / "before-1/rank-1.log").read_text() == "done\n"
    assert trace(unshared) == ["1", "2"]


def test_login_steps_come_before_the_submission(over_ssh, slurm):
    over_ssh.experiment(
        cluster={"slurm": {"partition": "main"}},
        before=[
            {"run": "test -e mended; hostname >>{{ run_dir }}/data", "on": "login"},
            {"run": "hostname >>{{ run_dir }}/data", "on": "controller"},
        ],
        run="cat {{ run_dir }}/data",
    )
    jobs = slurm.jobs("all")
    done = over_ssh.run("--json", status=1)
    assert (done.runs[0]["failure"]["cause"], slurm.jobs("all")) == ("environment", jobs)
    assert "step before-1" in done.err
    over_ssh.write("mended", "")
    (run,) = over_ssh.run("--json").runs
    assert over_ssh.log(run["id"]).read_text().split() == ["ctl", *run["hosts"]]
