"""The main job on real SSH hosts that have no Muster."""

import json

import pytest

from lab import HOME
from lab.machine import REPOSITORY

GPT = (
    f"python -m muster_workloads.gpt --data {REPOSITORY}/LICENSE "
    "--steps 15 --hidden 32 --global-batch 8"
)


@pytest.mark.parametrize("place", ["shared", "unshared"])
def test_two_hosts_train_and_the_reference_decides(place, request, lab):
    project = request.getfixturevalue(place)
    assert "No module" in lab["n1"].sh(
        f"{REPOSITORY}/.venv/bin/python -c 'import muster_workloads' 2>&1", check=False
    )
    keys = {
        "cluster": {"hosts": "n[1-2]"},
        "ranks_per_node": 2,
        "run": GPT + " --seed {{ seed }}",
        "sweep": {"seed": [7]},
        **({"workdir": "~"} if place == "unshared" else {}),
    }
    project.experiment(**keys)
    done = project.run("--json")
    (run,) = done.runs
    assert (run["status"], run["hosts"], run["attempts"]) == ("ok", ["n1", "n2"], 1)
    assert "on 4 ranks, over gloo" in done.err
    losses = [float(row["loss"]) for row in project.rows("records.csv")]
    assert len(losses) == 15
    assert losses[-1] == run["metrics"]["loss"] < losses[0] - 0.5
    assert all(project.log(run["id"], rank).exists() for rank in range(4))
    record = project.record(run["id"])
    assert record["versions"]["job"]["packages"]["torch"].startswith("2.13")
    assert record["run_dir"].startswith(
        f"{HOME}/muster/" if place == "unshared" else str(project.out)
    )

    project.experiment(**keys, expect={"reference": "paper.csv", "tolerance": "5%"})
    for factor, status in ((1.04, 0), (0.96, 0), (1.06, 3), (0.94, 3)):
        project.write("paper.csv", f"seed,loss\n7,{losses[-1] * factor}\n")
        done = project.run(status=status)
        assert "1 finished run reused" in done.err
        assert ("Miss: seed=7: loss is" in done.out) == bool(status)


@pytest.mark.parametrize("launcher, ranks", [("torch", 4), ("node", 2), ("none", 1)])
def test_each_launcher_gives_its_variables(shared, lab, launcher, ranks):
    shared.write("show.py", "import json, os; print(json.dumps(dict(os.environ)))")
    shared.experiment(
        cluster={"hosts": ["n3", "n1"]},
        ranks_per_node=2,
        launcher=launcher,
        run="python show.py; cat {{ hostfile }}; test {{ run_dir }} -ef $MUSTER_RUN_DIR",
        repeat=2,
    )
    runs = shared.run("--json").runs
    logs = sorted(shared.log(runs[0]["id"]).parent.glob("rank-*.log"))
    assert len(logs) == ranks
    for rank, log in enumerate(logs):
        first, *hostfile = log.read_text().splitlines()
        env, node = json.loads(first), rank // 2 if launcher == "torch" else rank
        assert hostfile == ["n3 slots=2", "n1 slots=2"]
        assert (env["MUSTER_HOST"], env["NODE_RANK"], env["NNODES"]) == (
            ["n3", "n1"][node],
            str(node),
            "2",
        )
        assert env["MASTER_ADDR"] == lab["n3"].address
        assert env["GLOO_SOCKET_IFNAME"] == env["NCCL_SOCKET_IFNAME"] == "eth0"
        assert env["MUSTER_ATTEMPT"] == "0"
        torch = [env.get(name) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")]
        assert torch == (
            [str(rank), str(rank % 2), "4", "2"] if launcher == "torch" else [None] * 4
        )


def test_files_come_back_from_nodes_that_share_nothing(unshared):
    unshared.experiment(
        cluster={"hosts": "n[1-2]"},
        workdir="{{ run_dir }}",
        run='echo "score=1$RANK" > out.json; echo kept > other.txt',
        collect=["*.json"],
        metrics={"score": {"pattern": r"score=(\d+)", "file": "out.json"}},
    )
    (run,) = unshared.run("--json").runs
    work = unshared.out / "runs" / run["id"] / "work"
    assert (work / "out.json").read_text() == "score=10\n"
    assert (work / "from-n2/out.json").read_text() == "score=11\n"
    assert not (work / "other.txt").exists()
    assert run["metrics"] == {"score": 10}


def test_the_run_folder_outlasts_attempts_but_not_fresh(unshared, lab):
    unshared.experiment(
        cluster={"hosts": "n1", "storage": "~/store"},
        workdir="~",
        run='ls "$MUSTER_RUN_DIR"; touch "$MUSTER_RUN_DIR/saved"; test $MUSTER_ATTEMPT = 1',
    )
    (run,) = unshared.run("--json", status=1).runs
    assert unshared.run("--json").runs[0]["attempts"] == 2
    assert unshared.log(run["id"], attempt=1).read_text() == "saved\n"
    unshared.run("--fresh", status=1)
    assert unshared.log(run["id"]).read_text() == ""
    assert len(list(lab["n1"].home.glob(f"store/experiment/{run['id']}-*/work/saved"))) == 2
