"""torch.compile: once for all layers and steps, and with the plain results."""

import functools
import os
import subprocess
import sys

import pytest

from workloads.layouts import GPT, LLAMA, MASKED, NAMES
from workloads.logs import column
from workloads.ranks import on_ranks

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
WHOLE = ["block", "norm", "softmax"]
HALVES = ["before_attention", "after_attention", "norm", "softmax"]
SPLIT = ["norm", "heads", "inner"]


@pytest.mark.parametrize(
    "ranks, layout, model, expected",
    [
        (1, "--micro-batch 6", LLAMA, WHOLE),
        slow(1, "--recompute full", GPT, WHOLE),
        slow(1, "--recompute sequence --micro-batch 6", MASKED, HALVES),
        slow(2, "--bucket-mib 0.1 --micro-batch 3", GPT, WHOLE),
        slow(2, "--fsdp --recompute full", LLAMA, WHOLE),
        slow(2, "--cp 2 --fsdp", MASKED, HALVES),
        slow(2, "--cp 2 --attention ulysses --recompute sequence", GPT, HALVES),
        slow(4, "--tp 2 --fsdp --recompute full", GPT, SPLIT),
    ],
    ids=lambda value: NAMES.get(str(value)),
)
def test_each_graph_is_compiled_once_and_in_its_trial(ranks, layout, model, expected):
    flags = f"{model} {layout} --layers 3"
    for graphs, gap in on_ranks(ranks, "compiling.graphs_and_gap", flags, "aot_eager"):
        assert graphs == expected
        assert gap < 1e-5


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    "ranks, layout, model, most",
    [
        (1, "--dtype bf16 --offload-optimizer", LLAMA, 0.04),
        (1, "--dtype bf16 --recompute sequence", MASKED, 0.04),
        (2, "--cp 2 --bucket-mib 0.1 --recompute full", GPT, 1e-4),
        (2, "--tp 2", LLAMA, 1e-4),
        (4, "--pp 2 --fsdp --micro-batch 3", GPT, 1e-4),
    ],
    ids=NAMES.get,
)
def test_the_real_compiler_gives_the_plain_losses_and_gradients(ranks, layout, model, most):
    flags = f"{model} {layout}"
    for graphs, gap in on_ranks(ranks, "compiling.graphs_and_gap", flags, "inductor", timeout=1000):
        assert len(graphs) == len(set(graphs) - {None}) > 0
        assert gap < most


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    "ranks, layout, backend",
    [(4, "zigzag", "aot_eager"), (4, "contiguous", "aot_eager"), (2, "striped", "inductor")],
)
def test_the_sums_of_the_ring_are_compiled_for_few_shapes(ranks, layout, backend):
    answers = on_ranks(ranks, "compiling.ring_graphs_and_gap", layout, backend, timeout=1000)
    assert {name for graphs, _ in answers for name in graphs} == {"blend", "projection"}
    for graphs, gap in answers:
        assert len(graphs) <= 4
        assert gap < 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", ["--tp 2", "--cp 2 --fsdp", "--cp 2 --bucket-mib 0.01 --attention ulysses"]
)
def test_ranks_stay_in_step_when_only_one_compiles(layout):
    flags = f"{GPT} {layout} --recompute sequence"
    answers = on_ranks(2, "compiling.graphs_and_gap", flags, "aot_eager", [1])
    assert [bool(graphs) for graphs, _ in answers] == [False, True]
    assert max(gap for _, gap in answers) < 1e-5


def test_a_block_takes_torchs_attention_only_if_that_is_the_kernel_that_we_choose():
    assert on_ranks(1, "compiling.whether_torch_attends", LLAMA) == [[True, False, False]]


@pytest.mark.slow
def test_a_node_without_a_compiler_warns_and_trains(tmp_path):
    missing = {"CXX": str(tmp_path / "none"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-m", "muster_workloads.gpt", *LLAMA.split(), "--compile"],
        env=os.environ | missing | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "warning: rank 0 does not use torch.compile for block, since" in done.stderr
    assert "No working C++ compiler" in done.stderr
    plain = on_ranks(1, "training.train", LLAMA)[0][0]
    assert column(done.stdout) == pytest.approx(column(plain), abs=1e-5)
