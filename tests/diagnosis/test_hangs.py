"""When a job counts as hung, and which rank is then named."""

import pytest

from muster.diagnosis.stacks import Frame, RankStack, describe, hang_failure
from muster.engine.watchdog import Watchdog

C10D = "/env/site-packages/torch/distributed/distributed_c10d.py"


def waiting(rank, function="all_reduce", **more):
    frames = Frame(function, C10D, "1"), Frame("train", "train.py", "9")
    return RankStack(f"n{rank // 2}", rank, frames=frames, **more)


def loading(rank, **more):
    return RankStack(f"n{rank // 2}", rank, frames=(Frame("load", "data.py", "88"),), **more)


def run_for(watchdog, seconds, each_second=lambda second: None):
    for second in range(seconds):
        each_second(second)
        if symptom := watchdog.tick(1):
            return symptom
    return None


def test_without_a_limit_ten_silent_minutes_get_one_warning():
    warnings = []
    watchdog = Watchdog(None, warnings.append)
    assert run_for(watchdog, 599) is None
    assert not warnings
    assert run_for(watchdog, 3000) is None
    assert len(warnings) == 1
    assert "No rank has printed for 10m00s" in warnings[0]


def test_a_step_that_stands_still_is_a_hang_although_the_job_prints():
    watchdog = Watchdog(10, print)
    assert not run_for(watchdog, 99, lambda n: watchdog.output(0, [f"step={n // 9} loss=1.0"]))
    symptom = run_for(watchdog, 12, lambda n: watchdog.output(0, ["step=10 loss=1.0", "waiting"]))
    assert symptom == "The job has been at step 10 for 10s."


def test_a_quiet_job_and_one_that_logs_from_one_rank_are_left_alone(project):
    project.experiment(
        cluster={"local": 3},
        hang_timeout="2s",
        run="[ $RANK != 1 ] || for n in 1 2 3; do sleep 1.4; echo working; done",
    )
    assert project.run("--json").runs[0]["status"] == "ok"


def test_a_hung_program_that_is_not_python(project):
    project.experiment(cluster={"local": 3}, hang_timeout="0.1s", run="[ $RANK != 1 ] || sleep 60")
    failure = project.run("--json", status=1).runs[0]["failure"]
    assert (failure["cause"], failure["host"], failure["rank"]) == ("hang", "local1", 1)
    assert "in sleep" in failure["message"]


@pytest.mark.parametrize(
    ("stacks", "host", "rank", "words"),
    [
        (
            [waiting(0), loading(1)],
            "n0",
            1,
            "in load (data.py:88) while 1 rank waits in all_reduce",
        ),
        ([waiting(0), waiting(1), waiting(2, "barrier")], "n1", 2, "in barrier"),
        ([waiting(0), waiting(1, "recv"), waiting(2, "recv"), loading(3)], "n1", 3, "in load"),
        ([waiting(0), waiting(1, state="T")], "n0", 1, "stopped by a signal"),
        ([loading(0), loading(2, state="D", kernel="rpc_wait")], "n1", 2, "kernel (rpc_wait)"),
        ([waiting(0), waiting(1), RankStack("n1", 2, "X")], "n1", 2, "gone"),
        ([waiting(0), waiting(1), loading(2), loading(3)], "n1", None, "2 of its ranks"),
        ([waiting(0), waiting(1), waiting(2)], None, None, "no rank stands out"),
        ([loading(0), waiting(1), loading(2), waiting(3)], None, None, "no rank stands out"),
    ],
)
def test_the_rank_that_differs(stacks, host, rank, words):
    failure = hang_failure(stacks, "Silent.")
    assert (failure.host, failure.rank) == (host, rank)
    assert words in failure.message


def test_ranks_in_one_place_are_shown_once():
    lines = describe([loading(5), *(waiting(rank) for rank in range(5))])
    assert [line for line in lines if not line.startswith(" ")] == [
        "rank 5 on n2: in load (data.py:88)",
        "ranks 0-4 on n[0-2]: in all_reduce, called in train (train.py:9)",
    ]


@pytest.mark.parametrize("last", ["step=9 loss=1.0", "step=9 loss=1.0 steps=10"])
@pytest.mark.parametrize("saving", ["saving", "step=9 shards_saved={}", None])
def test_after_what_may_be_its_last_step_a_job_may_save_for_as_long_as_it_prints(last, saving):
    watchdog = Watchdog(10, print)
    watchdog.output(0, [last])

    def save(n):
        watchdog.output(0, [saving.format(n)]) if saving else watchdog.sizes({1: n + 1})

    assert not run_for(watchdog, 99, save)
    assert run_for(watchdog, 12) == "No rank has printed for 10s."


def test_with_steps_left_other_lines_do_not_hide_a_hang():
    watchdog = Watchdog(10, print)
    watchdog.output(0, ["step=3 loss=1.0 steps=10"])
    symptom = run_for(watchdog, 12, lambda n: watchdog.output(0, ["waiting"]))
    assert symptom == "The job has been at step 3 for 10s."


def test_a_long_save_that_prints_is_not_ended(project):
    save = "for n in 1 2 3 4 5 6 7 8; do sleep 0.5; echo saving; done"
    project.experiment(hang_timeout="1s", run=f"echo step=1 loss=2.0; {save}")
    assert project.run("--json").runs[0]["status"] == "ok"
