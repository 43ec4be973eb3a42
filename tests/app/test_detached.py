"""--detach, status, logs, cancel and on_finish, with nodes on this machine."""

import os
import re
import signal
from pathlib import Path
from xml.etree import ElementTree

import pytest

import muster
from lab.machine import wait_for
from project import finish

OUT = "results/experiment"
WAITING = (
    'echo $$ > pid-$RANK; echo "step=3 steps=9 loss=2.5 rank=$RANK n={{ n }}"; '
    "until [ -e go ]; do sleep 0.05; done; echo the end of {{ n }}"
)


def gone(pid):
    stat = Path(f"/proc/{pid}/stat")
    return not stat.exists() or stat.read_text().rpartition(") ")[2].startswith("Z")


def said_by_hook(project):
    return "".join(path.read_text() for path in project.folder.glob("hook"))


@pytest.fixture
def waiting(project):
    """Two runs on two nodes. They last until there is a file `go`."""
    project.experiment(
        cluster={"local": 2},
        run=WAITING,
        sweep={"n": [1, 2]},
        pass_env=["HOOK_TOKEN"],
        on_finish='echo "$MUSTER_STATUS $HOOK_TOKEN $MUSTER_SUMMARY" $(ls "$MUSTER_OUT") >> hook',
    )
    flags = ("--detach", "--junit", "junit.xml", "--metrics-file", "metrics.txt")
    done = project.run(*flags, env={"HOOK_TOKEN": "hush-hush"})
    assert "must stay on" in done.err and f"muster status {OUT}" in done.err
    wait_for(lambda: len(list(project.out.glob("runs/*/attempt-0/rank-*.log"))) == 2)
    wait_for(lambda: all(log.stat().st_size for log in project.out.rglob("rank-*.log")))
    yield project
    muster.cancel(project.out)


def test_a_detached_sweep_is_followed_to_its_end(waiting):
    state = waiting.muster("status", OUT, "--json").json
    assert state["controller"] == "running"
    assert [run["status"] for run in state["runs"]] == ["running", "pending"]
    assert "step=3/9 loss=2.5" in waiting.muster("status", OUT).out
    assert "another controller" in waiting.run("--detach", status=2, env={"HOOK_TOKEN": "x"}).err

    following = waiting.start("logs", OUT, "-f", "--rank", "-1")
    assert "rank=1 n=1" in following.stdout.readline()
    waiting.write("go", "")
    lines = [line.rstrip() for line in following.stdout]
    assert lines == ["the end of 1", "step=3 steps=9 loss=2.5 rank=1 n=2", "the end of 2"]
    assert following.wait() == 0

    state = muster.status(waiting.out)
    assert (state.controller, state.exit_status) == ("finished", 0)
    first = state.runs[0].id
    assert waiting.muster("logs", OUT, "--run", first[:6], "-n", "1").out == "the end of 1\n"
    assert "ranks 0 to 1" in waiting.muster("logs", OUT, "--rank", "2", status=2).err
    hook = wait_for(lambda: re.match(r"(?s).*report.html", said_by_hook(waiting)))
    assert hook[0].startswith("ok hush-hush 2 runs: 2 ok")
    assert ElementTree.parse(waiting.folder / "junit.xml").getroot().get("tests") == "2"
    assert "n_2.loss=2.5" in (waiting.folder / "metrics.txt").read_text()
    files = (path for path in waiting.out.rglob("*") if path.is_file())
    assert not [path for path in files if b"hush-hush" in path.read_bytes()]


def test_cancel_returns_once_the_ranks_have_ended(waiting):
    assert "rank" in muster.status(waiting.out, stacks=True).stacks
    done = waiting.muster("cancel", OUT, "--json")
    assert [run["status"] for run in done.runs] == ["cancelled", "pending"]
    assert all(gone(int(path.read_text())) for path in waiting.folder.glob("pid-*"))
    assert wait_for(lambda: said_by_hook(waiting)).startswith("cancelled")


def test_a_dead_controller_is_told_from_a_live_one(waiting):
    pid = int(re.search(r"pid (\d+)", muster.status(waiting.out).detail)[1])
    assert os.getsid(pid) != os.getsid(0)
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: all(gone(int(path.read_text())) for path in waiting.folder.glob("pid-*")))
    done = waiting.muster("status", OUT, "--json", status=1)
    assert done.json["controller"] == "dead"
    assert [run["status"] for run in done.runs] == ["cancelled", "pending"]
    waiting.write("go", "")
    runs = waiting.run("--json", env={"HOOK_TOKEN": "x"}).runs
    assert [(run["status"], run["attempts"]) for run in runs] == [("ok", 2), ("ok", 1)]


def test_cancel_reaches_a_run_in_another_terminal(project):
    project.experiment(
        cluster={"local": 2},
        launcher="node",
        ranks_per_node=4,
        run="[ $NODE_RANK = 0 ] || echo step=3 loss=2.5; sleep 100",  # as Megatron, on the last
        on_finish="echo oops; exit 7",
    )
    running = project.start("run", "experiment.yaml")
    wait_for(lambda: list(project.out.glob("runs/*/*/rank-1.log")))
    wait_for(lambda: muster.status(project.out).progress, what="the last node's step")
    assert muster.cancel(project.out).runs[0].status == "cancelled"
    assert "oops\nWarning: on_finish ended with status 7" in finish(running, 130).err


def test_mistakes_are_named(project):
    for command in ("status", "logs", "cancel"):
        assert "no experiment has started in" in project.muster(command, "nowhere", status=2).err
    assert not (project.folder / "nowhere").exists()
    project.experiment(run="true")
    assert "goes with --detach" in project.run("--controller", "head", status=2).err
    with pytest.raises(muster.InputError, match="is not a host"):
        muster.status("-oProxyCommand=x:results")
    with pytest.raises(muster.InputError, match="is a folder"):
        muster.run(project.folder / "experiment.yaml", out=project.out, junit=project.folder)
