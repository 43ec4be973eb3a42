"""What makes the trainer fast or small on a GPU leaves its losses as they are."""

import functools

import pytest

from workloads.layouts import GPT, LLAMA, MASKED
from workloads.logs import column
from workloads.ranks import on_ranks

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@functools.cache
def plainly(ranks, flags):
    return on_ranks(ranks, "training.train", flags)[0][0]


@pytest.mark.parametrize(
    "ranks, layout",
    [(1, ""), slow(2, "--fsdp"), slow(4, "--tp 2 --pp 2"), slow(4, "--tp 2 --fsdp")],
)
def test_offloading_the_optimiser_changes_no_loss(ranks, layout):
    flags = f"{LLAMA} --steps 4 {layout}"
    (log,), *_ = on_ranks(ranks, "training.train_in_small_pieces", f"{flags} --offload-optimizer")
    for name in ("loss", "grad_norm"):
        assert column(log, name) == column(plainly(ranks, flags), name)


@pytest.mark.parametrize(
    "ranks, layout",
    [
        (2, "--bucket-mib 0.01 --micro-batch 2"),
        slow(2, ""),
        slow(2, "--fsdp --micro-batch 2"),
        slow(4, "--tp 2 --micro-batch 2"),
        slow(4, "--pp 2 --micro-batch 2"),
        slow(4, "--pp 2 --fsdp --micro-batch 2"),
        slow(4, "--tp 2 --cp 2 --fsdp --recompute sequence"),
    ],
)
def test_offloading_the_exact_weights_changes_losses_only_by_rounding(ranks, layout):
    flags = f"{GPT} --steps 4 --dtype bf16 {layout}"
    (log,), *_ = on_ranks(ranks, "training.train_in_small_pieces", f"{flags} --offload-optimizer")
    assert column(log) == pytest.approx(column(plainly(ranks, flags)), abs=0.005)
    norms = column(plainly(ranks, flags), "grad_norm")
    assert column(log, "grad_norm") == pytest.approx(norms, rel=0.01)


def test_offloading_keeps_updates_that_are_too_small_for_bf16():
    flags = f"{LLAMA} --dtype bf16 --offload-optimizer --lr 1e-3 --steps 8"
    ((moved, follow),) = on_ranks(1, "training.norm_weights_after", flags)
    assert moved > 2**-8  # one step is less than half the distance from 1 to the next bf16
    assert follow


@pytest.mark.parametrize(
    "ranks, layout", [(1, ""), slow(2, "--fsdp"), slow(2, "--pp 2"), slow(2, "--bucket-mib 0.01")]
)
def test_offloading_sums_many_micro_batches_in_fp32(ranks, layout):
    flags = f"{LLAMA} --seq 4 --dtype bf16 --global-batch {64 * ranks} --micro-batch 1 {layout}"
    for error in on_ranks(ranks, "training.gradient_error_of_offloading", flags):
        assert error < 0.004  # sums in bf16 miss this


def test_gradients_in_bf16_stay_right_over_many_tokens():
    flags = "--layers 1 --hidden 16 --seq 32 --global-batch 256 --offload-optimizer"
    assert on_ranks(1, "training.worst_gradient_in_bf16", flags)[0] < 0.02


@pytest.mark.parametrize("passes, most", [(1, 4), slow(4, 6)])
def test_offloading_leaves_the_device_what_muster_plan_says_or_less(passes, most):
    flags = f"--layers 16 --hidden 128 --seq 2 --global-batch {passes} --micro-batch 1"
    (size,) = on_ranks(1, "training.bytes_on_device", f"{flags} --dtype bf16 --offload-optimizer")
    assert size == pytest.approx(most, abs=0.4)


@pytest.mark.parametrize("folder", ["shared", slow("{rank}")])
def test_offloading_may_change_at_a_resume(tmp_path, folder):
    model = f"{LLAMA} --fsdp --dtype bf16"
    flags = f"{model} --checkpoints {tmp_path}/{folder} --save-every 1"
    parts = ("--steps 1", "--steps 3 --offload-optimizer", "--steps 4")
    logs, _ = on_ranks(2, "training.train", *(f"{flags} {part}" for part in parts))
    losses, expected = column("".join(logs)), column(plainly(2, f"{model} --steps 4"))
    assert losses[:2] == expected[:2]
    assert losses == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize(
    "ranks, layout",
    [(1, ""), slow(2, "--fsdp"), slow(4, "--tp 2 --fsdp"), slow(3, "--bucket-mib 0.01")],
)
def test_an_offloaded_run_resumes_exactly(tmp_path, ranks, layout):
    model = f"{LLAMA} --dtype bf16 --offload-optimizer {layout}"
    flags = f"{model} --checkpoints {tmp_path} --save-every 2"
    logs, *_ = on_ranks(ranks, "training.train", f"{flags} --steps 2", f"{flags} --steps 5")
    assert column("".join(logs)) == column(plainly(ranks, f"{model} --steps 5"))


def test_fsdp_gets_no_document_ids_to_send_to_the_device():
    assert on_ranks(2, "training.tensors_given_to_fsdp", f"{MASKED} --fsdp") == [2, 2]


def test_a_command_keeps_the_folder_that_release_0_1_0_gave_it(tmp_path):
    flags = f"{GPT} --steps 1 --save-every 1 --out {tmp_path}"
    on_ranks(1, "training.train", flags, f"{flags} --offload-optimizer --no-compile")
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["1dd5741f"]


def test_each_weight_is_cast_once_in_a_step():
    flags = f"{LLAMA} --dtype bf16 --micro-batch 4 --recompute full"
    ((embedding, *others),) = on_ranks(1, "training.casts_in_a_step", flags)
    assert (embedding, set(others)) == (0, {1})


@pytest.mark.slow
def test_a_step_reads_no_value_before_its_end():
    commands = (GPT, LLAMA, f"{MASKED} --micro-batch 6 --recompute sequence")
    assert on_ranks(1, "training.step_without_data", *commands) == [{"meta"}]


@pytest.mark.parametrize(
    "fault, reason, parts",
    [
        slow("forward", "its result 1 is off by", 4),
        ("backward", "its gradient 1 is off by", 3),
        slow("raises", "it raised RuntimeError (no C compiler)", 4),
    ],
)
def test_a_rank_whose_compiler_is_wrong_goes_on_without_it(fault, reason, parts):
    flags = f"{LLAMA} --steps 2 --cp 2 --recompute sequence --fsdp"
    (log, quiet), (_, said) = on_ranks(2, "training.train_with_a_compiler", flags, fault)
    assert column(log) == pytest.approx(column(plainly(2, flags)), abs=1e-5)
    assert quiet == ""
    assert (
        "warning: rank 1 does not use torch.compile for before attention, since " + reason in said
    )
    assert said.count(reason) == len(said.splitlines()) == parts


@pytest.mark.parametrize("fault", ["short", "short raises"])
def test_the_code_for_a_shorter_last_chunk_has_a_trial_of_its_own(fault):
    flags = f"{LLAMA} --steps 2 --loss-chunk 100"
    ((log, said),) = on_ranks(1, "training.train_with_a_compiler", flags, fault)
    assert column(log) == pytest.approx(column(plainly(1, flags)), abs=1e-5)
    assert said.count("does not use torch.compile for softmax") == len(said.splitlines()) == 1
