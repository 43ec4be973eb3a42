"""However a job ends, nothing of it stays behind, and nothing else is touched."""

import os
import signal
import time

import pytest

from lab.machine import children, wait_for
from project import Project, finish

# Children that leave the session, ignore SIGTERM, lose their parent and clear their environment.
STUBBORN = """
setsid bash -c 'trap "" TERM HUP INT; sleep 901 & wait' &
(setsid sleep 902 &)
env -i setsid sleep 903 &
trap '' TERM
touch ready-$RANK
sleep 904
"""


def start_stubborn(project, **keys):
    project.experiment(
        **{"cluster": {"hosts": "n[1-2]"}, "ranks_per_node": 2, "run": STUBBORN, **keys}
    )
    process = project.start("run", "experiment.yaml", "--json")
    wait_for(lambda: len(list(project.folder.glob("ready-*"))) == 4, what="the ranks")
    return process


def sleepers(lab, *machines):
    return [line for line in lab.job_processes(*machines).values() if "sleep 90" in line]


def agents(lab, name):
    """The guardian's pid and the worker's, without the keepers below them."""
    pids = {pid for pid, line in lab.job_processes(lab[name]).items() if "muster-agent" in line}
    (guardian,) = pids.difference(*map(children, pids))
    return [guardian, *pids.intersection(children(guardian))]


def kill_together(pids):
    for number in (signal.SIGSTOP, signal.SIGKILL):  # so that none sees another go
        for pid in pids:
            os.kill(pid, number)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_ending_the_controller_ends_the_job_and_no_other(shared, lab, number):
    (shared.folder / "other").mkdir()
    other = Project(shared.folder / "other", lab)
    other.experiment(
        cluster={"hosts": "n[1-2]"}, run="touch up-$RANK; until [ -e go ]; do sleep .1; done"
    )
    neighbour = other.start("run", "experiment.yaml")
    process = start_stubborn(shared)
    wait_for(lambda: len(list(other.folder.glob("up-*"))) == 2)
    assert len(sleepers(lab)) >= 16

    os.kill(process.inner, number)
    wait_for(lambda: not sleepers(lab), 5, "the job to end")
    if number != signal.SIGKILL:
        assert finish(process, 130).runs[0]["status"] == "cancelled"
        assert shared.rows()[0]["status"] == "cancelled"
    assert neighbour.poll() is None
    other.write("go", "")
    finish(neighbour)
    wait_for(lambda: not lab.job_processes(), 5, "the agents to end")


@pytest.mark.parametrize("victims", [[0], [1], [0, 1]], ids=["guardian", "worker", "both"])
def test_killing_the_agent_ends_the_job(shared, lab, victims):
    process = start_stubborn(shared)
    pids = [agents(lab, "n2")[index] for index in victims]
    kill_together(pids)
    wait_for(lambda: not sleepers(lab), 5, "the job to end")
    failure = finish(process, 1).runs[0]["failure"]
    assert (failure["cause"], failure["host"]) == ("host-lost", "n2")


@pytest.mark.parametrize(
    ("name", "cause"), [("KILL", "host-lost"), ("TERM", "host-lost"), ("SEGV", "killed")]
)
def test_a_rank_that_is_ended_just_before_its_agent_is_no_culprit(shared, lab, name, cause):
    """As when Slurm kills a step, or a host shuts down. A crash stays the rank's own."""
    script = f"""
        if [ $RANK = 1 ]; then until [ -e go ]; do sleep .02; done; kill -{name} $$; fi
        trap 'touch told' TERM
        touch up
        until [ -e gone ]; do sleep .02 || true; done
    """
    shared.experiment(cluster={"hosts": "n[1-2]"}, run=script)
    process = shared.start("run", "experiment.yaml", "--json")
    wait_for((shared.folder / "up").exists)
    pids = agents(lab, "n2")
    shared.write("go", "")
    wait_for((shared.folder / "told").exists, what="the controller to hear of the rank")
    kill_together(pids)
    shared.write("gone", "")
    failure = finish(process, 1).runs[0]["failure"]
    assert (failure["cause"], failure["host"]) == (cause, "n2")


def test_the_next_agent_clears_what_is_left_when_everything_was_killed(shared, lab):
    process = start_stubborn(shared)
    pids = [process.inner, *agents(lab, "n1"), *agents(lab, "n2")]
    kill_together(pids)
    process.kill()
    assert sleepers(lab)
    shared.experiment(cluster={"hosts": "n[1-2]"}, run="true")
    shared.run()
    assert not sleepers(lab)


@pytest.mark.parametrize("tail", ["", " 2>&1 | tee rank-$RANK.txt"], ids=["plain", "tee"])
@pytest.mark.parametrize("place", ["shared", "unshared"])
def test_a_failing_rank_ends_all_and_is_named(request, place, shared, lab, tail):
    project = request.getfixturevalue(place)
    shared.write(
        "job.py",
        """
        import os, pathlib, signal, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        pathlib.Path("up-" + os.environ["RANK"]).touch()
        while not (os.environ["RANK"] == "3" and os.path.exists("go")):
            time.sleep(0.02)
        print("loading shard 12")
        raise ValueError("shard 12 is damaged")
        """,
    )
    project.experiment(
        cluster={"hosts": "n[1-2]"},
        ranks_per_node=2,
        workdir=str(shared.folder),
        run="python job.py" + tail,
    )
    process = project.start("run", "experiment.yaml", "--json")
    wait_for(lambda: len(list(shared.folder.glob("up-*"))) == 4)
    shared.write("go", "")
    wait_for(lambda: not any("job.py" in line for line in lab.job_processes().values()), 5)
    done = finish(process, 1)
    failure = done.runs[0]["failure"]
    assert (failure["cause"], failure["host"], failure["rank"]) == ("exception", "n2", 3)
    assert "n2 rank 3 failed first" in done.err
    assert "loading shard 12" in done.err
    assert "ValueError: shard 12 is damaged" in done.err
    assert "damaged" in (project.out / failure["log"]).read_text()


def test_the_culprit_is_named_although_its_peers_exit_first(shared):
    shared.write(
        "job.py",
        """
        import atexit, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank() == 1:
            atexit.register(time.sleep, 30)
            atexit.register(dist.destroy_process_group)
            raise KeyError("the real fault")
        dist.all_reduce(torch.ones(1))
        """,
    )
    shared.experiment(cluster={"hosts": "n[1-2]"}, run="python job.py")
    failure = shared.run("--json", status=1).runs[0]["failure"]
    assert (failure["cause"], failure["host"], failure["rank"]) == ("exception", "n2", 1)
    assert "the real fault" in failure["lines"][-1]


def test_what_a_good_run_leaves_running_is_ended(shared, lab):
    shared.experiment(cluster={"hosts": "n1"}, run="(setsid sleep 901 &); echo done")
    shared.run()
    assert not sleepers(lab)


def test_a_host_that_is_cut_off_ends_its_own_ranks(new_lab):
    project = Project(new_lab.shared, new_lab)
    process = start_stubborn(project, host_timeout="4s")
    new_lab.set_link(new_lab["n2"], "down")
    time.sleep(1)
    assert sleepers(new_lab, new_lab["n2"])
    failure = finish(process, 1).runs[0]["failure"]
    assert (failure["cause"], failure["host"]) == ("host-lost", "n2")
    wait_for(lambda: not sleepers(new_lab), 5)
