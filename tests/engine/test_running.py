"""`muster run` on local nodes."""

import json
import shlex
import subprocess

import pytest

import muster
from project import commit_all

TWO = {"local": 2}


@pytest.mark.parametrize(
    ("launcher", "expected"),
    [
        ("torch", ["0/4 0 0/2", "1/4 1 0/2", "2/4 0 1/2", "3/4 1 1/2"]),
        ("node", ["/  0/2", "/  1/2"]),
        ("none", ["/  0/2"]),
    ],
)
def test_launchers(project, launcher, expected):
    run = 'echo "$RANK/$WORLD_SIZE $LOCAL_RANK $NODE_RANK/$NNODES"; cat {{ hostfile }}'
    project.experiment(cluster=TWO, ranks_per_node=2, launcher=launcher, run=run)
    (run,) = project.run("--json").runs
    logs = sorted(project.log(run["id"]).parent.glob("rank-*.log"))
    hostfile = "local0 slots=2\nlocal1 slots=2\n"
    assert [log.read_text() for log in logs] == [f"{line}\n{hostfile}" for line in expected]


def test_a_failed_run_gets_its_row_and_the_sweep_goes_on(project):
    project.experiment(
        run="case {{ n }} in 2) exit 7;; 3) sleep 60;; esac; echo score={{ n }}",
        sweep={"n": [1, 2, 3, 4]},
        timeout="{{ 0.3 if n == 3 else 60 }}",
        metrics={"score": r"score=(\S+)"},
    )
    done = project.run(status=1)
    assert [(row["n"], row["status"], row["score"]) for row in project.rows()] == [
        ("1", "ok", "1"),
        ("2", "failed", ""),
        ("3", "timeout", ""),
        ("4", "ok", "4"),
    ]
    assert "exited with status 7" in done.err
    assert "report.html" in done.out
    assert "\x1b" not in done.text


def test_an_allowed_failure_is_a_result(project):
    project.experiment(
        run="echo 'torch.OutOfMemoryError: CUDA out of memory.'; exit 1",
        allow_failure=["gpu-out-of-memory"],
    )
    (run,) = project.run("--json").runs
    assert (run["status"], run["failure"]["cause"]) == ("failed", "gpu-out-of-memory")


def test_a_dry_run_shows_what_a_real_run_does(project):
    project.experiment(
        cluster=TWO,
        run="echo {{ v }} $A $RANK",
        params={"v": "a 'b'"},
        env={"A": "x y", "MY_TOKEN": "hunter2"},
    )
    text = project.run("--dry-run").out
    assert all(word in text for word in ("local0:", "local1:", "RANK=1", shlex.quote("x y")))
    assert "hunter2" not in text
    (process,) = project.run("--dry-run", "--json").runs[0]["job"]["nodes"][1]["processes"]
    assert not project.out.exists()

    env = process["env"] | {"PATH": "/usr/bin:/bin"}
    by_hand = subprocess.run(process["argv"], env=env, capture_output=True, text=True)
    (run,) = project.run("--json").runs
    assert project.log(run["id"], 1).read_text() == by_hand.stdout == "a 'b' x y 1\n"


def test_the_record_has_what_is_needed_to_repeat_the_run(project):
    project.write("train.sh", "echo $1")
    project.experiment(cluster=TWO, run="sh train.sh {{ lr }}", params={"lr": "1e-4"})
    commit = commit_all(project.folder)
    record = project.record(project.run("--json").runs[0]["id"])
    assert record["run"]["command"] == "sh train.sh 1e-4"
    assert record["hosts"] == ["local0", "local1"]
    assert record["code"]["commit"] == commit
    assert record["code"]["dirty"] is False
    assert record["versions"]["muster"] == muster.__version__
    assert "torch" in json.dumps(record["versions"]["job"])
    project.write("train.sh", "echo changed")
    assert project.record(project.run("--json").runs[0]["id"])["code"]["dirty"] is True


def test_the_python_api(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    file = project.experiment(
        run="echo score={{ n }}",
        sweep={"n": [1]},
        metrics={"score": r"score=(\S+)"},
        expect={"max": {"score": 2}},
    )
    result = muster.run(file, set={"n": [2, 3]})
    assert [(run.params["n"], run.metrics["score"]) for run in result.runs] == [(2, 2), (3, 3)]
    assert (result.ok, result.exit_status) == (False, 3)
    assert result.report.exists()
    with pytest.raises(muster.InputError, match="no parameter"):
        muster.run(file, set={"m": 1})


@pytest.mark.parametrize(
    ("nodes", "ranks", "env", "threads"),
    [
        (1, 1, {}, "unset"),
        (1, 2, {}, "1"),
        (2, 1, {}, "1"),
        (2, 1, {"OMP_NUM_THREADS": 3}, "3"),
    ],
)
def test_ranks_that_share_a_machine_take_one_thread_each(
    project, monkeypatch, nodes, ranks, env, threads
):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    project.experiment(
        cluster=TWO,
        nodes=nodes,
        ranks_per_node=ranks,
        env=env,
        run="echo ${OMP_NUM_THREADS-unset}",
    )
    (run,) = project.run("--json").runs
    said = [project.log(run["id"], rank).read_text() for rank in range(nodes * ranks)]
    assert said == [f"{threads}\n"] * nodes * ranks
