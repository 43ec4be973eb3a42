"""Breaks in the network, lost hosts and their spares, and a full disk on the controller."""

import os
import signal

import pytest

from breaks import survives_a_break
from lab.machine import REPOSITORY, UID, wait_for
from project import Project, finish


@pytest.fixture
def own(new_lab):
    return Project(new_lab.shared, new_lab)


def cut(machine, chain="input"):
    """Drop all that comes in or goes out, with no word to the other side."""
    hook = f"'{{ type filter hook {chain} priority 0; policy drop; }}'"
    machine.sh(f"nft add table inet t; nft add chain inet t c {hook}")


def test_a_break_just_short_of_the_timeout_harms_nothing_and_loses_no_line(unshared):
    survives_a_break(unshared, "ctl", "n2", cluster={"hosts": "n[1-2]"})


def test_a_stuck_agent_on_a_sound_host_is_ended_with_its_ranks(shared, lab):
    shared.experiment(
        cluster={"hosts": "n[1-2]"}, host_timeout="2s", run="touch up-$RANK; sleep 60"
    )
    process = shared.start("run", "experiment.yaml", "--json")
    wait_for(lambda: len(list(shared.folder.glob("up-*"))) == 2)
    for pid, line in lab.job_processes(lab["n2"]).items():
        if "muster-agent" in line:
            os.kill(pid, signal.SIGSTOP)
    failure = finish(process, 1).runs[0]["failure"]
    assert (failure["cause"], failure["host"]) == ("host-lost", "n2")
    assert "sleep 60" not in lab.job_processes().values()


@pytest.mark.parametrize(("chain", "in_step"), [("input", False), ("output", True)])
def test_a_cut_off_node_has_stopped_before_its_spare_starts(own, new_lab, chain, in_step):
    script = """
        trap '' TERM
        touch up-$NODE_RANK
        while [ $MUSTER_ATTEMPT = 0 ]; do echo 0 >>writes; sleep .02 || true; done
        echo 1 >>writes; sleep 1
    """
    keys = {"before": [{"run": script, "on": "each"}], "run": ":"} if in_step else {"run": script}
    own.experiment(cluster={"hosts": "n[1-3]"}, spares=1, host_timeout="3s", **keys)
    process = own.start("run", "experiment.yaml", "--json")
    wait_for(lambda: len(list(own.folder.glob("up-*"))) == 2)
    cut(new_lab["n1"], chain)
    (run,) = finish(process).runs
    assert (run["attempts"], run["hosts"]) == (2, ["n3", "n2"])
    writes = (own.folder / "writes").read_text().split()
    assert writes == sorted(writes)


def test_when_all_hosts_vanish_none_is_blamed(own, new_lab):
    own.experiment(cluster={"hosts": "n[1-2]"}, host_timeout="2s", run="touch up-$RANK; sleep 60")
    process = own.start("run", "experiment.yaml", "--json")
    wait_for(lambda: len(list(own.folder.glob("up-*"))) == 2)
    cut(new_lab.controller)
    done = finish(process, 1)
    assert (done.runs[0]["failure"]["cause"], done.runs[0]["failure"]["host"]) == ("network", None)
    assert "set aside" not in done.err


def test_training_survives_a_power_loss_with_the_same_loss(own, new_lab):
    own.experiment(
        cluster={"hosts": "n[1-3]"},
        spares=1,
        host_timeout="4s",
        sweep={"calm": [False, True]},
        # The first attempt's log goes no further than its checkpoint, so it cannot finish early.
        run=f"""
            python -m muster_workloads.gpt --data {REPOSITORY}/LICENSE --steps 60 --hidden 32 \\
                --save-every 20 | while read -r line; do
                echo "$line"
                if [[ {{{{ calm }}}}$MUSTER_ATTEMPT$line = false0*saved* ]]; then
                    kill -STOP $(pgrep -s 0 python); touch saved; sleep 60
                fi
            done
        """,
    )
    process = own.start("run", "experiment.yaml", "--json")
    wait_for((own.folder / "saved").exists, 120)
    new_lab.power_off(new_lab["n2"])
    disturbed, calm = finish(process).runs
    assert (disturbed["attempts"], disturbed["hosts"]) == (2, ["n1", "n3"])
    assert (calm["attempts"], calm["hosts"]) == (1, ["n1", "n3"])
    assert "resumed from step" in own.log(disturbed["id"], attempt=1).read_text()
    assert disturbed["metrics"]["loss"] == calm["metrics"]["loss"]
    first = own.record(disturbed["id"])["attempts"][0]["failure"]
    assert (first["cause"], first["host"]) == ("host-lost", "n2")


def test_spares_need_shared_storage(unshared, shared):
    keys = {"run": "touch $MUSTER_RUN_DIR/ran", "workdir": "~", "spares": 1}
    unshared.experiment(cluster={"hosts": "n[1-3]"}, **keys)
    assert "is not the same folder on n[2-3]" in unshared.run(status=2).err
    unshared.experiment(cluster={"hosts": "n[1-3]", "storage": str(shared.folder)}, **keys)
    assert unshared.run("--json").runs[0]["hosts"] == ["n1", "n2"]
    assert len(list(shared.folder.rglob("ran"))) == 1


def test_a_full_disk_on_the_controller_keeps_the_earlier_results(unshared, lab):
    disk = unshared.folder / "results"
    disk.mkdir()
    mount = f"tmpfs -o size=24m,uid={UID} tmpfs {disk}"
    lab.controller.sh(f"mount -t {mount}")
    unshared.experiment(
        cluster={"hosts": "n1"},
        workdir="~",
        run="yes | head -c {{ size }} || true",
        sweep={"size": ["10", "30M"]},
    )
    try:
        done = unshared.run(status=1)
        assert "No space left on device" in done.err
        assert "Finished runs are kept" in done.err
        inside = lab.controller.path(disk / "experiment")
        assert (inside / "results.csv").read_text().splitlines()[1].endswith(",10,ok,")
        assert not [name for _, _, names in os.walk(inside) for name in names if "tmp" in name]
        lab.controller.sh(f"mount -o remount,size=99m {disk}")
        assert "1 finished run reused" in unshared.run().err
    finally:
        lab.controller.sh(f"umount {disk}")
