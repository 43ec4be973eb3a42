"""Every layout trains the same model."""

import functools

import pytest

from workloads.layouts import GPT, LAYOUTS, LLAMA, MASKED, NAMES
from workloads.logs import column
from workloads.ranks import on_ranks


@functools.cache
def alone(model):
    return on_ranks(1, "training.train", model)[0][0]


@pytest.mark.parametrize("ranks, layout, model", LAYOUTS, ids=NAMES.get)
def test_ten_steps_give_the_losses_of_one_process(ranks, layout, model):
    (log,), *others = on_ranks(ranks, "training.train", f"{model} {layout}")
    expected = column(alone(model))
    assert len(expected) == 10
    assert expected[-1] < expected[0] - 0.5
    assert column(log) == pytest.approx(expected, abs=1e-4)
    # Adam hides a wrong scale of the gradients from the loss, but not from their norm.
    assert column(log, "grad_norm") == pytest.approx(column(alone(model), "grad_norm"), rel=1e-3)
    assert log.splitlines()[1] == alone(model).splitlines()[1]  # the parameters
    assert all(other == [""] for other in others)


@pytest.mark.parametrize(
    "ranks, layout, model",
    [
        (2, "--cp 2", GPT),
        (4, "--tp 2 --pp 2 --micro-batch 6 --no-fused-loss", GPT),
        (4, "--pp 2 --fsdp --micro-batch 3 --recompute sequence", LLAMA),
        (4, "--tp 2 --cp 2", LLAMA),
    ],
    ids=NAMES.get,
)
def test_bf16_follows_fp32(ranks, layout, model):
    (log,), *_ = on_ranks(ranks, "training.train", f"{model} {layout} --dtype bf16")
    assert "bfloat16" in log
    assert column(log) != pytest.approx(column(alone(model)), abs=1e-5)
    assert column(log) == pytest.approx(column(alone(model)), abs=0.02)


@pytest.mark.parametrize(
    "ranks, base",
    [
        (1, GPT),
        (2, f"{GPT} --tp 2 --vocab 257"),
        (2, f"{MASKED} --cp 2 --layout striped --global-batch 2"),
        (3, f"{GPT} --cp 3 --head-groups 3"),
        (2, f"{GPT} --cp 2 --attention ulysses"),
    ],
    ids=["alone", "tp", "striped", "zigzag", "ulysses"],
)
def test_checkpointing_and_the_fused_loss_change_no_gradient(ranks, base):
    switches = [
        "--loss-chunk 50",
        "--no-fused-loss --recompute full",
        *(f"--no-fused-loss --recompute sequence --keep {share}" for share in (0.25, 0.5, 0.8, 1)),
    ]
    for gaps in on_ranks(ranks, "training.gradient_gaps", base, switches):
        assert gaps == dict.fromkeys(switches, pytest.approx(0, abs=1e-5))
