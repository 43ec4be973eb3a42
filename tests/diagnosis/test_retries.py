"""`retries`, `spares` and `parallel` on local nodes."""

import signal

import pytest

from lab.machine import wait_for
from muster.engine.attempt import _shortage_failure
from muster.engine.pool import Shortage
from project import finish

ECC = "echo 'CUDA error: uncorrectable ECC error encountered'; exit 1"


def test_a_retry_goes_on_in_the_same_folder(project):
    run = 'echo $MUSTER_ATTEMPT >>"$MUSTER_RUN_DIR/seen"; [ $MUSTER_ATTEMPT = {{ good }} ]'
    project.experiment(run=run, sweep={"good": [1, 9]}, retries=2)
    done = project.run("--json", status=1)
    assert [(run["status"], run["attempts"]) for run in done.runs] == [("ok", 2), ("failed", 3)]
    assert (project.out / "runs" / done.runs[0]["id"] / "work/seen").read_text() == "0\n1\n"
    assert done.runs[0]["failure"] is None
    assert "Retry 2 of 2" in done.err


def test_what_will_only_repeat_is_not_retried(project):
    errors = ["CUDA out of memory", "ModuleNotFoundError: No module named 'x'"]
    project.experiment(run="echo {{ error }}; exit 1", sweep={"error": errors}, retries=3)
    assert [run["attempts"] for run in project.run("--json", status=1).runs] == [1, 1]


def test_a_spare_takes_the_place_of_a_bad_host_for_good(project):
    project.experiment(
        cluster={"local": 4},
        run=f"if [ $MUSTER_HOST = local1 ]; then {ECC}; fi",
        repeat=2,
        spares=1,
    )
    done = project.run("--json")
    assert [(run["attempts"], run["hosts"]) for run in done.runs] == [
        (2, ["local0", "local3", "local2"]),
        (1, ["local0", "local2", "local3"]),
    ]
    assert "local1 is set aside" in done.err


def test_more_spares_than_hosts_are_refused(project):
    project.experiment(cluster={"local": 2}, run="true", nodes=2, spares=1)
    assert "2 nodes and 1 spare are wanted" in project.run(status=2).err


def test_small_runs_go_side_by_side_on_separate_nodes(project):
    project.experiment(
        cluster={"local": 5},
        spares=1,
        parallel=True,
        sweep={"job": [{"n": n, "nodes": nodes} for n, nodes in enumerate([2, 1, 1, 4, 1])]},
        run="""
            mkdir busy-$MUSTER_HOST; touch up-{{ n }}
            until [ -e up-0 -a -e up-1 -a -e up-2 ]; do sleep .02; done
            rmdir busy-$MUSTER_HOST
        """,
        timeout="60s",
    )
    runs = project.run("--json").runs
    assert [run["attempts"] for run in runs] == [1] * 5
    assert sorted(host for run in runs[:3] for host in run["hosts"]) == runs[3]["hosts"]
    assert all("local4" not in run["hosts"] for run in runs)


def test_ctrl_c_ends_all_parallel_runs(project):
    project.experiment(
        cluster={"local": 2},
        nodes=1,
        parallel=True,
        repeat=3,
        run="touch {{ repeat }}.up; sleep 60",
    )
    process = project.start("run", "experiment.yaml", "--json")
    wait_for(lambda: len(list(project.folder.glob("*.up"))) == 2)
    process.send_signal(signal.SIGINT)
    statuses = [run["status"] for run in finish(process, 130).runs]
    assert statuses == ["cancelled", "cancelled", "pending"]


@pytest.mark.parametrize("flags", ["--tp 3", "--data missing.txt"])
def test_the_trainers_refusal_is_not_retried_and_blames_no_host(project, flags):
    run = f"python -m muster_workloads.gpt {flags}"
    project.experiment(cluster={"local": 2}, nodes=1, run=run, retries=2)
    done = project.run("--json", status=1)
    assert (done.runs[0]["failure"]["cause"], done.runs[0]["attempts"]) == ("environment", 1)
    assert "set aside" not in done.err


def test_too_few_hosts_are_a_failure_even_if_none_has_an_error():
    failure = _shortage_failure(Shortage([], wanted=3, found=2))
    assert failure.message == "the run needs 3 nodes, and only 2 can be had."
