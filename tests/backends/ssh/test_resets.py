"""A connection that is reset harms no run, and a controller that is gone still ends it."""

import os
import signal

import pytest

from lab.links import Links
from lab.machine import wait_for
from project import finish

COUNT = """
touch up-$RANK; n=0
until [ -e go ]; do echo "line $((n += 1))"; sleep .01; done
echo end; touch done-$RANK; exit $((RANK * {status}))
"""


def start(project, run, **keys):
    project.experiment(cluster={"hosts": "n[1-2]"}, run=run, **keys)
    process = project.start("run", "experiment.yaml", "--json")
    wait_for(lambda: len(list(project.folder.glob("up-*"))) == 2)
    return process


def logins(lab):
    return {pid for pid, line in lab["n2"].processes().items() if "sshd" in line.split()[0]}


def reset(lab, meanwhile=lambda: None):
    before = logins(lab)
    assert before
    with Links(lab).resetting("ctl", "n2"):
        wait_for(lambda: not before & logins(lab), what="the reset")
        meanwhile()


def agents(lab):
    return {pid for pid, line in lab.job_processes(lab["n2"]).items() if "muster-agent" in line}


def reset_and_recover(lab):
    before = agents(lab)
    reset(lab)
    wait_for(lambda: len(agents(lab) - before) == 2, what="a second agent")


def ranks(lab):
    return [line for line in lab.job_processes().values() if "sleep 90" in line]


@pytest.mark.parametrize("keys", [{}, {"launcher": "mpi"}], ids=["direct", "mpi"])
def test_resets_lose_no_line(shared, lab, keys):
    process = start(shared, COUNT.format(status=0), host_timeout="20s", **keys)
    for _ in range(3):
        reset_and_recover(lab)
    shared.write("go", "")
    done = finish(process)
    (run,) = done.runs
    *lines, last = shared.log(run["id"], rank=1).read_text().splitlines()
    assert (run["attempts"], run["status"], last) == (1, "ok", "end")
    assert lines == [f"line {n}" for n in range(1, len(lines) + 1)]
    assert "n2: the connection broke, and a new one has taken over" in done.err
    wait_for(lambda: not lab.job_processes(), 5, "the agents to end")


def test_a_rank_that_fails_during_the_break_is_heard_of(shared, lab):
    def fail():
        shared.write("go", "")
        wait_for((shared.folder / "done-1").exists)

    process = start(shared, COUNT.format(status=7), host_timeout="20s")
    reset(lab, fail)
    failure = finish(process, 1).runs[0]["failure"]
    assert (failure["host"], failure["rank"], failure["lines"][-1]) == ("n2", 1, "end")
    assert "7" in failure["message"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_after_a_takeover_the_job_still_ends_with_the_controller(shared, lab, number):
    process = start(shared, "touch up-$RANK; while :; do echo on; sleep .1; done & sleep 901")
    reset_and_recover(lab)
    for line in process.stderr:
        if "taken over" in line:
            break
    assert ranks(lab)
    os.kill(process.inner, number)
    wait_for(lambda: not lab.job_processes(), 10, "all to end long before the lease")
    process.communicate()


def test_ranks_end_with_the_lease_when_no_connection_comes(shared, lab):
    def give_up():
        assert ranks(lab)
        failure = finish(process, 1).runs[0]["failure"]
        assert (failure["cause"], failure["host"]) == ("host-lost", "n2")
        wait_for(lambda: not lab.job_processes(), 15, "the lease to end")

    process = start(shared, "touch up-$RANK; sleep 901", host_timeout="4s")
    reset(lab, give_up)


def test_a_run_that_starts_again_first_ends_the_ranks_that_wait_for_a_dead_controller(shared, lab):
    script = """
        trap '' TERM
        if [ -e again ]; then echo new >>writes; sleep 1; exit; fi
        touch up-$RANK
        while :; do echo old >>writes; sleep .02 || true; done
    """
    process = start(shared, script)
    pids = list(lab.controller.processes())  # with its ssh, which makes it look like a break
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            os.kill(pid, number)
    process.kill()
    wait_for(lambda: not logins(lab))
    assert agents(lab)
    shared.write("again", "")
    shared.run()
    wait_for(lambda: not lab.job_processes(), 5, "the old ranks to be gone")
    assert (shared.folder / "writes").read_text().split()[-1] == "new"
