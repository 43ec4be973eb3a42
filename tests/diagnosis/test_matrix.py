"""Staged faults in real torch jobs: each gets its cause, its host and its rank."""

import contextlib
import random
import tempfile
from pathlib import Path

import pytest

from lab import Lab
from lab.machine import wait_for
from project import Project, finish

JOB = Path(__file__).with_name("faulty.py")
# The cause, whether a rank is named, and words of the message or the lines under it.
FAULTS = {
    "exception": ("exception", True, "KeyError: 'staged'"),
    "segfault": ("killed", True, "in meet_fault"),
    "kill": ("killed", True, "SIGKILL"),
    "memory": ("out-of-memory", True, "can't allocate memory"),
    "disk": ("disk-full", True, "No space left"),
    "loader": ("hang", True, "in load_batch (faulty.py:"),
    "stop": ("hang", True, "stopped by a signal"),
    "power": ("host-lost", False, "was silent"),
    "partition": ("host-lost", False, "was silent"),
    "firewall": ("network", False, "is cut off from the other nodes"),
}
CHANCE = random.Random(8)
CASES = [(fault, rank) for fault in FAULTS for rank in (0, CHANCE.choice([1, 2]))]


@pytest.fixture(scope="module")
def three(lab_available):
    with Lab(hosts=3) as lab:
        yield lab


def stage(fault, lab, host, undo):
    if fault == "power":
        lab.power_off(host)
        undo.callback(lab.power_on, host)
    else:
        peers = [m for m in lab.machines.values() if m.address and m is not host]
        peers = [m.address for m in peers if fault == "partition" or m is not lab.controller]
        host.sh(
            "nft add table inet t; nft add chain inet t in '{ type filter hook input priority 0; }'"
            f"; nft add rule inet t in ip saddr '{{ {', '.join(peers)} }}' drop"
        )
        undo.callback(host.sh, "nft delete table inet t")


@pytest.mark.parametrize(("fault", "rank"), CASES)
def test_the_culprit_is_named(three, fault, rank):
    cause, has_rank, words = FAULTS[fault]
    project, host = Project(Path(tempfile.mkdtemp(dir=three.shared)), three), three.hosts[rank]
    project.write("faulty.py", JOB.read_text())
    project.experiment(
        cluster={"hosts": "n[1-3]"},
        run=f"python faulty.py {fault} {rank}",
        hang_timeout="1s" if cause in ("hang", "network") else "60s",
        host_timeout="4s" if cause == "host-lost" else "60s",
        # Rank 0's cases have py-spy at hand; in the others each rank prints its own stack.
        **({} if rank == 0 else {"setup": "mkdir -p bin; ln -sf /bin/false bin/py-spy"}),
        env={"PATH": {"prepend": str(project.folder / "bin")}},
    )
    with contextlib.ExitStack() as undo:
        undo.callback(three.end_user_processes)
        if fault == "disk":
            host.sh("mkdir -p /run/small; mount -t tmpfs -o size=64k,mode=1777 tmpfs /run/small")
            undo.callback(host.sh, "umount /run/small")
        process = project.start("run", "experiment.yaml", "--json")
        if fault in ("power", "partition", "firewall"):
            wait_for((project.folder / "ready").exists, 120)
            stage(fault, three, host, undo)
            project.write("go", "")
        done = finish(process, 1)
        failure = done.runs[0]["failure"]
        found = failure["cause"], failure["host"], failure["rank"]
        assert found == (cause, host.name, rank if has_rank else None), done.err
        assert words in done.err
        assert failure["advice"]
        if cause == "hang":
            assert "while 2 ranks wait in all_reduce" in failure["message"]
        living = [machine for machine in three.hosts if fault != "power" or machine is not host]
        wait_for(lambda: "faulty.py" not in str(three.job_processes(*living)), 10)
        assert not list(project.folder.glob("core*"))
