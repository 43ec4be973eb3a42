"""The workloads on CUDA's kernels and over NCCL. The ranks share one GPU, and meet on loopback."""

import functools

import pytest

from workloads.layouts import GPT, LAYOUTS, LLAMA, MASKED, NAMES
from workloads.logs import column
from workloads.ranks import on_ranks

on_gpu = functools.partial(on_ranks, backend="nccl", timeout=60)


@functools.cache
def alone(model):
    return on_gpu(1, "training.train", f"{model} --dtype fp32")[0][0]


@pytest.mark.parametrize("dtype, most", [("float32", 1e-4), ("bfloat16", 0.1)])
@pytest.mark.parametrize(
    "ranks, kv_heads, options", [(2, 4, {}), (4, 2, {"node_size": 2})], ids=["2", "2x2 grouped"]
)
def test_every_method_layout_and_mask(ranks, kv_heads, options, dtype, most):
    for gaps in on_gpu(ranks, "attending.every_case", 2 * ranks, kv_heads, options, dtype):
        assert len(gaps) == 4 * 3 * 7
        assert {case: gap for case, gap in gaps.items() if not gap < most} == {}


@pytest.mark.parametrize(
    "dtype, size, kernels",
    [
        ("bfloat16", 128, {"flash"}),
        ("float16", 64, {"flash"}),
        ("float32", 64, {"efficient"}),
        ("bfloat16", 320, {"efficient"}),
        ("bfloat16", 20, set()),
    ],
)
def test_each_kernel_is_about_as_exact_as_torchs_own_attention(dtype, size, kernels):
    for called, ours, theirs in on_gpu(2, "attending.long_case", dtype, size):
        assert called - {"cudnn"} == kernels
        assert ours < max(1e-4, 3 * theirs)


@pytest.mark.parametrize("dtype, size", [("bfloat16", 128), ("float16", 64), ("float32", 64)])
def test_the_fastest_kernels_pass_their_trials(dtype, size):
    ((offered, chosen),) = on_gpu(1, "choosing.chosen_on_gpu", dtype, size)
    assert chosen == offered


@pytest.mark.parametrize("model", [GPT, LLAMA, MASKED], ids=NAMES.get)
@pytest.mark.parametrize("flags, place", [("", "cuda"), ("--offload-optimizer", "cpu")])
def test_the_host_does_not_wait_inside_a_step(model, flags, place):
    (places,) = on_gpu(1, "training.step_with_waits_forbidden", f"{model} {flags}")
    assert places == {"weight": place, "mean": place, "square": place}


def test_the_host_does_not_wait_for_documents_under_fsdp():
    assert len(on_gpu(2, "training.step_with_waits_forbidden", f"{MASKED} --fsdp")) == 2


@pytest.mark.timeout(900)
@pytest.mark.parametrize("ranks, layout", [(1, ""), (2, "--tp 2"), (2, "--fsdp"), (2, "--cp 2")])
def test_compiling_and_offloading_keep_the_losses(tmp_path, ranks, layout):
    flags = (
        f"{LLAMA} {layout} --compile --offload-optimizer --checkpoints {tmp_path} --save-every 5"
    )
    losses = []
    for steps in (5, 10):
        command = f"{flags} --steps {steps}"
        (log, said), *_ = on_gpu(ranks, "training.train_and_warnings", command, timeout=400)
        assert "does not use" not in said
        losses += column(log)
    assert losses == pytest.approx(column(alone(LLAMA)), abs=0.02)


def test_bf16_and_extreme_gradients_stay_accurate():
    for errors in on_gpu(4, "attending.precision"):
        assert errors["burst"] < 2 * errors["alone"] < 0.1
        assert errors[1e-24] < 1e-5
        assert errors[1e24] < 1e-5


def test_gathering_undoes_sharding():
    assert on_gpu(4, "attending.round_trips")[1]["zigzag"] == [1, 6]


@pytest.mark.parametrize(
    "ranks, layout, model",
    [(1, "--micro-batch 3 --recompute sequence", GPT), *LAYOUTS],
    ids=NAMES.get,
)
def test_ten_steps_give_the_losses_of_one_process(ranks, layout, model):
    commands = (f"{model} {layout} --dtype fp32", f"{model} {layout}")
    (exact, usual), *_ = on_gpu(ranks, "training.train", *commands)
    expected = column(alone(model))
    assert expected[-1] < expected[0] - 0.5
    assert column(exact) == pytest.approx(expected, abs=1e-4)
    assert column(exact, "grad_norm") == pytest.approx(column(alone(model), "grad_norm"), rel=1e-3)
    assert "over nccl" in usual and "bfloat16" in usual
    assert column(usual) == pytest.approx(expected, abs=0.02)


def test_the_layout_may_change_at_each_resume(tmp_path):
    losses = []
    for last, ranks, layout in ((3, 4, "--tp 2 --fsdp"), (6, 2, "--pp 2"), (10, 1, "")):
        flags = f"{GPT} --dtype fp32 --checkpoints {tmp_path} --save-every 3 --steps {last}"
        losses += column(on_gpu(ranks, "training.train", f"{flags} {layout}")[0][0])
    assert losses == pytest.approx(column(alone(GPT)), abs=1e-4)


@pytest.mark.parametrize("dtype", ["float", "bfloat16"])
def test_every_collective_gives_the_right_values(dtype):
    flags = f"--collective all -e 1M -f 32 -n 2 --warmup 1 --dtype {dtype}"
    (log, status), *_ = on_gpu(4, "collecting.run", flags)
    assert status == 0
    assert "backend nccl" in log and "/libnccl" in log
    assert log.count("Out of bounds values : 0 OK") == 7
