"""A run that is killed and started again ends as an undisturbed one does."""

import functools
import os
import re

import pytest

from workloads.logs import SMALL, column, steps
from workloads.ranks import RankFailed, on_ranks


def train(ranks, flags):
    return on_ranks(ranks, "training.train", f"{SMALL} {flags}")[0][0]


def outcome(log):
    return [(step["step"], step["loss"], step["grad_norm"]) for step in steps(log)]


undisturbed = functools.cache(train)


@pytest.mark.parametrize(
    "ranks, moment, survivor",
    [
        (3, "before the data", 3),
        (2, "before the metadata", 3),
        (2, "before the rename", 3),
        (2, "before the old one goes", 6),
    ],
)
def test_a_kill_in_the_middle_of_a_save_loses_nothing(tmp_path, ranks, moment, survivor):
    layout = "--bucket-mib 0.1" if ranks == 3 else ""  # DDP, where the order of sums matters
    flags = f"{layout} --out {tmp_path} --save-every 3"
    with pytest.raises(RankFailed):
        on_ranks(ranks, "training.die_in_second_save", f"{SMALL} {flags}", moment)
    log = train(ranks, flags)
    assert f"resumed from step {survivor} " in log
    assert outcome(log) == outcome(undisturbed(ranks, layout))[survivor:]
    assert [path.name for path in tmp_path.glob("checkpoints/*/*")] == ["step-10"]


def test_the_layout_may_change_at_each_resume(tmp_path):
    losses = []
    for last, ranks, layout in (
        (2, 4, "--tp 2 --fsdp"),
        (4, 4, "--pp 2 --cp 2 --micro-batch 6"),
        (6, 4, "--tp 2"),
        (8, 4, "--tp 2 --pp 2 --micro-batch 6"),
        (10, 1, ""),
    ):
        log = train(ranks, f"--checkpoints {tmp_path} --save-every 2 --steps {last} {layout}")
        losses += column(log)
    assert losses == pytest.approx(column(undisturbed(2, "")), abs=1e-4)


def test_a_finished_run_repeats_its_last_line_and_another_command_starts_afresh(tmp_path):
    flags = f"{SMALL} --out {tmp_path} --save-every 5"
    first, again, other = on_ranks(1, "training.train", flags, flags, f"{flags} --seed 4")[0]
    assert steps(again) == steps(first)[-1:]
    assert len(steps(other)) == 10


def test_a_checkpoint_of_another_run_is_refused_and_kept(tmp_path):
    flags = f"{SMALL} --checkpoints {tmp_path} --save-every 2 --steps 2"
    commands = (flags, f"{flags} --lr 0.1", f"{flags} --steps 1")
    assert on_ranks(1, "training.refusals", *commands)[0] == [
        "accepted",
        f"{tmp_path}/step-2 was trained with lr 0.003, and this run has 0.1. "
        "Repeat that setting, or give another --checkpoints.",
        f"{tmp_path}/step-2 is past --steps 1. Raise that, or move it away.",
    ]
    (data,) = tmp_path.glob("step-2/*.distcp")
    os.truncate(data, 1000)
    ((message,),) = on_ranks(1, "training.refusals", f"{flags} --steps 3")
    assert message.startswith(f"rank 0 cannot load {tmp_path}/step-2: ")


@pytest.mark.parametrize("layout", ["", "--fsdp", "--tp 2", "--pp 2 --micro-batch 6"])
def test_ranks_that_share_no_folder_resume_from_their_own_parts(tmp_path, layout):
    flags = f"--checkpoints {tmp_path}/{{rank}} --save-every 2 {layout}"
    first, rest = train(2, f"{flags} --steps 4"), train(2, flags)
    assert "resumed from step 4 " in rest
    assert outcome(first + rest) == outcome(undisturbed(2, layout))
    assert len(list(tmp_path.glob("*/*"))) == 2


def test_parts_count_only_as_a_whole_set_of_one_layout(tmp_path):
    flags = f"--checkpoints {tmp_path}/{{rank}} --save-every 2"
    train(2, f"{flags} --steps 2")
    older = {path: path.read_bytes() for path in tmp_path.glob("*/*")}
    train(2, f"{flags} --steps 4")
    # As after a kill that came between the two ranks' renames.
    next(tmp_path.glob("1/*")).unlink()
    for path, content in older.items():
        path.write_bytes(content)
    refusals = on_ranks(2, "training.refusals", f"{SMALL} {flags} --fsdp")
    assert all("trained with fsdp False" in said for (said,) in refusals)
    log = train(2, flags)
    assert "some ranks have no part of step 4" in log
    assert outcome(log) == outcome(undisturbed(2, ""))[2:]


def test_with_no_flag_it_saves_by_the_clock_and_resumes(tmp_path):
    first, again = (
        on_ranks(2, "training.train_by_a_fast_clock", SMALL, str(tmp_path))[0] for _ in range(2)
    )
    assert re.findall(r"saved step (\d+) ", first) == ["3", "6", "9"]
    assert "resumed from step 9 " in again
    assert outcome(again) == outcome(first)[9:]


@pytest.mark.parametrize(
    ("name", "variables"),
    [("USR1", {}), ("TERM", {"MUSTER_WARNING_SIGNAL": "TERM"}), ("TERM", {"SLURM_JOB_ID": "7"})],
)
def test_at_the_warning_of_a_time_limit_all_ranks_save_and_stop(tmp_path, name, variables):
    flags = f"--out {tmp_path} --save-every 0"
    ends = on_ranks(2, "training.warned_in_step_4", f"{SMALL} {flags}", name, variables)
    assert [status for _, status in ends] == [75, 75]
    assert "saved step 4 " in ends[0][0]
    assert outcome(ends[0][0] + train(2, flags)) == outcome(undisturbed(2, ""))
