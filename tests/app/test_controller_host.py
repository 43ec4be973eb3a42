"""--controller: the lab's controller is the laptop, and n4 the head node."""

import pytest

from lab.machine import HOME, wait_for

OUT = "results/experiment"


@pytest.fixture
def head(lab):
    """It has the user's key, and so can log in to the other hosts."""
    key = f"{HOME}/.ssh/id_ed25519"
    lab["n4"].write(key, lab.controller.path(key).read_text(), 0o600)
    lab["n4"].write(f"{HOME}/.ssh/known_hosts", lab.known_hosts)
    yield lab["n4"]
    lab["n4"].sh("rm -rf .ssh/id_ed25519 .ssh/known_hosts muster", user=True, cwd=HOME)


def test_the_experiment_outlives_the_laptop(lab, head, shared, unshared):
    unshared.write("job.sh", 'echo waiting; until [ -e "$1/go" ]; do sleep 0.05; done; say n=$2')
    unshared.write("bin/say", '#!/bin/sh\necho "$1"', 0o755)
    unshared.experiment(
        cluster={"hosts": "n[1-2]"},
        sync=True,
        env={"PATH": {"prepend": "./bin"}},
        run=f"bash job.sh {shared.folder} {{{{ n }}}}",
        sweep={"n": [1, 2]},
        metrics={"score": r"n=(\S+)"},
        on_finish=f"hostname > {shared.folder}/hook",
    )
    done = unshared.run("--detach", "--controller", "n4", "--json", "--junit", "junit.xml")
    assert done.json["controller"] == "running" and "must stay" not in done.err
    assert "is at work on n4" in unshared.run(status=2).err
    lab.set_link(lab.controller, "down")
    try:
        shared.write("go", "")
        wait_for((shared.folder / "hook").exists, 60, "the experiment's end")
    finally:
        lab.set_link(lab.controller, "up")
    assert (shared.folder / "hook").read_text() == "n4\n"

    assert shared.muster("logs", done.json["remote"], "-f").out == "waiting\nn=2\n"
    runs = unshared.muster("status", OUT, "--json").runs
    assert [run["metrics"] for run in runs] == [{"score": 1}, {"score": 2}]
    assert [row["score"] for row in unshared.rows()] == ["1", "2"]
    assert (unshared.folder / "junit.xml").exists()


def test_a_head_node_that_shares_the_folder_works_in_it(lab, head, shared):
    shared.experiment(cluster={"hosts": "n[1-2]"}, run="touch started-$RANK; sleep 100")
    shared.run("--detach", "--controller", "n4")
    wait_for((shared.folder / "started-1").exists, 60)
    assert shared.muster("cancel", f"n4:{shared.out}", "--json").runs[0]["status"] == "cancelled"
    assert not lab.job_processes(lab["n1"], lab["n2"])
    assert not (head.home / "muster").exists()


def test_a_head_node_without_a_key_is_refused_at_once(lab, shared):
    shared.experiment(cluster={"hosts": "n[1-2]"}, run="true")
    done = shared.run("--detach", "--controller", "n3", status=1)
    assert "can log in to none of the hosts" in done.err
    assert "`prepare: {trust: true}`" in done.err
