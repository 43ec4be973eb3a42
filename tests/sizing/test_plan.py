"""`muster plan`: layouts, memory, time, flags and bad input."""

import itertools

import pytest

from results.reading import muster

SMALL = "--layers 12 --hidden 768 --heads 12 --vocab 50257 --seq 1024"


def test_it_lists_exactly_the_valid_layouts(plan):
    layouts = plan(f"{SMALL} --gpus 24 --global-batch 12 --micro-batch 2")["layouts"]
    valid = {
        (tp, pp, cp, dp)
        for tp, pp, cp in itertools.product(range(1, 25), repeat=3)
        for dp in range(1, 25)
        if tp * pp * cp * dp == 24 and not (12 % tp or 12 % pp or 1024 % (2 * cp) or 12 % (2 * dp))
    }
    assert sorted((x["tp"], x["pp"], x["cp"], x["dp"]) for x in layouts) == sorted(valid)


def test_the_ranking_follows_practice(plan):
    def best(flags):
        return plan(f"--gpu H100 {flags}")["layouts"][0]

    assert best("--preset gpt2 --gpus 8 --global-batch 512")["dp"] == 8
    assert best("--preset llama-3-8b --gpus 64 --seq 256K --global-batch 2")["cp"] >= 4
    layouts = plan("--preset gpt-175b --gpus 512 --global-batch 1536")["layouts"]
    assert layouts[0]["tp"] <= 8 and layouts[0]["pp"] > 1
    fits = [layout["fits"] for layout in layouts]
    assert fits == sorted(fits, reverse=True) and set(fits) == {True, False}
    slow = "--preset llama-3-8b --gpus 64 --global-batch 128 --network-gb-s"
    assert best(f"{slow} 0.5")["dp"] < best(f"{slow} 400")["dp"]


@pytest.mark.parametrize(
    "precision, sizes", [("bf16", (6, 12)), ("fp16", (4, 16)), ("fp32", (8, 8))]
)
def test_each_zero_stage_shards_its_part(plan, precision, sizes):
    found = plan(f"--preset llama-2-7b --gpus 8 --tp 1 --pp 1 --cp 1 --precision {precision}")
    state = {
        row["zero"]: (row["weights_gib"] + row["gradients_gib"] + row["optimizer_gib"])
        * (2**30 / found["parameters"])
        for row in found["savings"]
    }
    assert state[0] == pytest.approx(sum(sizes), rel=1e-5)
    assert state[1] == pytest.approx(sizes[0] + sizes[1] / 8, rel=1e-5)
    assert state[3] == pytest.approx(sum(sizes) / 8, rel=1e-5)
    assert state[3] < state[2] < state[1]
    kept = [row["activations_gib"] for row in found["savings"][:4]]
    assert kept == sorted(set(kept), reverse=True)


def test_an_offloaded_optimiser_takes_no_memory_on_the_device(plan):
    flags = "--preset llama-2-7b --gpus 8 --tp 1 --pp 1 --cp 1 --zero 0"
    usual, found = plan(flags), plan(f"{flags} --offload-optimizer")
    saved = usual["layouts"][0]["memory_gib"] - found["layouts"][0]["memory_gib"]
    assert saved * 2**30 / found["parameters"] == pytest.approx(12, rel=1e-5)
    assert {row["optimizer_gib"] for row in found["savings"]} == {0}
    assert set(found["megatron_flags"]) - set(usual["megatron_flags"]) == {
        "--optimizer-cpu-offload",
        "--use-precision-aware-optimizer",
        "--use-distributed-optimizer",
    }


def test_where_nothing_fits_the_remedy_does(plan):
    flags = "--preset llama-2-7b --gpus 32 --seq 1M --global-batch 1"
    found = plan(flags)
    assert not any(layout["fits"] for layout in found["layouts"])
    remedy = found["remedy"]
    again = plan(f"{flags} --zero {remedy['zero']} --recompute {remedy['recompute']}")
    assert again["layouts"][0] == remedy
    assert plan("--preset gpt-1t --gpus 2")["remedy"] is None


@pytest.mark.parametrize("mfu", ["50", "50%", "0.5"])
def test_the_time_for_a_budget(plan, mfu):
    found = plan(f"--preset gpt-175b --gpus 1024 --gpu H100 --tokens 300B --mfu {mfu}")
    flops = 72 * 96 * 12288**2 * (1 + 2048 / (6 * 12288) + 51200 / (12 * 96 * 12288))
    assert found["budget"]["seconds"] == pytest.approx(300e9 * flops / (1024 * 989e12 / 2))


@pytest.mark.parametrize(
    "seconds, warning", [(1.1, ""), (0.11, "an MFU of 416.5%"), (0.47, "an HFU of 102.5%")]
)
def test_a_step_above_the_peak_gets_a_warning(seconds, warning):
    flags = f"--preset gpt-22b --gpu A100 --gpus 8 --global-batch 4 --step-time {seconds} --json"
    said = muster("plan", *flags.split()).err
    assert said.partition(" is above")[0].removeprefix("Warning: ") == warning


@pytest.mark.parametrize(
    "name, peak, memory",
    [
        ("NVIDIA A100-SXM4-40GB", 312, 40),
        ("NVIDIA H100 80GB HBM3", 989, 80),
        ("NVIDIA H100 PCIe", 756, 80),
        ("NVIDIA H200 NVL", 835, 141),
        ("gb200", 2500, 186),
        ("AMD Instinct MI250X", 191.5, 64),
        ("Gaudi 3", 1678, 128),
        ("HL-225", 432, 96),
        ("HL-325L", 1678, 128),
        ("NVIDIA A100-SXM-64GB", 312, 64),
        ("NVIDIA A800-SXM4-40GB", 312, 40),
        ("NVIDIA A100 80GB PCIe", 312, 80),
        ("H100 94GB", 989, 94),
        ("NVIDIA GH200 480GB", 989, 96),
        ("NVIDIA GH200 120GB", 989, 96),
        ("NVIDIA GH200 144G HBM3e", 989, 144),
        ("NVIDIA B300 SXM6 AC", 2250, 268),
        ("NVIDIA GB300", 2500, 277),
        ("NVIDIA H800", 989, 80),
        ("NVIDIA H800 PCIe", 756, 80),
        ("NVIDIA H20", 148, 96),
        ("NVIDIA H20-3e", 148, 141),
        ("NVIDIA L40S", 362, 45),
        ("NVIDIA GeForce RTX 4090", 165.2, 24),
        ("rtx5090", 209.5, 32),
        ("NVIDIA RTX A6000", 154.8, 48),
        ("NVIDIA RTX 6000 Ada Generation", 364.2, 48),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", 503.8, 96),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", 438.9, 96),
        ("RTX PRO 6000", None, 96),
        ("AMD Instinct MI300A", 980.6, 128),
        ("AMD Instinct MI325X", 1307, 256),
        ("AMD Instinct MI355X", 2500, 288),
    ],
)
def test_devices_are_known_by_their_vendors_names(plan, name, peak, memory):
    device = plan(SMALL, "--gpu", name)["device"]
    assert (device["peak_tflops"], device["memory_gib"]) == (peak, memory)


@pytest.mark.parametrize(
    "name",
    [
        "NVIDIA GeForce RTX 4090 Laptop GPU",
        "NVIDIA GeForce RTX 4090 D",
        "NVIDIA GeForce RTX 3090 Ti",
        "Quadro RTX 6000",
        "NVIDIA H800 NVL",
        "NVIDIA L40S-12Q",
        "NVIDIA A100-SXM4-40GB MIG 1g.5gb",
        "HL-205",
        "AMD Instinct MI250X/MI250",
    ],
)
def test_a_relative_or_a_slice_is_not_taken_for_the_device(name):
    assert "is not known" in muster("plan", *SMALL.split(), "--gpu", name, status=2).err


@pytest.mark.parametrize(
    "name, rates",
    [
        ("NVIDIA H100 80GB HBM3", [3350, 450, 64]),
        ("NVIDIA H800", [3350, 200, 64]),
        ("NVIDIA A100-PCIE-40GB", [1555, None, 32]),
        ("NVIDIA A100-SXM-64GB", [None, None, 32]),
        ("AMD Instinct MI300X", [5300, 7 * 64, 64]),
    ],
)
def test_a_device_has_the_rates_that_are_published_for_it(plan, name, rates):
    device = plan(SMALL, "--gpu", name)["device"]
    assert [device[f"{part}_gb_s"] for part in ("memory", "link", "pcie")] == rates
    assert "data sheet" in device["source"]


def test_the_text_and_the_megatron_flags(project):
    flags = "--preset mixtral-8x7b --seq 4K --gpus 64 --tp 2 --pp 4 --ep 8 --virtual-stages 2"
    words = ["plan", *flags.split(), "--cp", "1", "--global-batch", "256", "--tokens", "1T"]
    text = project.muster(*words).out
    assert "46,702,792,704 parameters (46.7B), of which a token uses 12,879,925,248" in text
    assert "1,000,000,000,000 tokens at 40% MFU take" in text
    only = muster(*words, "--megatron-flags").out
    assert only.strip() in " ".join(text.replace("\\", "").split())
    for wanted in (
        "--group-query-attention --num-query-groups 8 --ffn-hidden-size 14336",
        "--num-experts 8 --moe-router-topk 2",
        "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 4",
        "--expert-model-parallel-size 8 --num-layers-per-virtual-pipeline-stage 4",
        "--sequence-parallel --micro-batch-size 1 --global-batch-size 256",
    ):
        assert wanted in only


@pytest.mark.parametrize(
    "flags, message",
    [
        (f"{SMALL} --gpus 8 --tp 8", "heads (12) must divide by tp (8). Try tp 6 or 12."),
        (f"{SMALL} --gpus 5 --pp 5", "layers (12) must divide by pp (5). Try pp 4 or 6."),
        (f"{SMALL} --gpus 6 --tp 4", "(4 x 1 x 1 = 4). Try 4 or 8 ranks."),
        (f"{SMALL} --gpus 3 --cp 3", "must divide by 2 x cp (6). Try seq 1020 or 1026."),
        (f"{SMALL} --gpus 7 --global-batch 8", "Try global_batch 7 or 14."),
        (f"{SMALL} --heads 7", "Try hidden 763 or 770, or heads 6 or 8."),
        (f"{SMALL} --gpu V100 --precision bf16", "V100 has no bf16."),
        (f"{SMALL} --gpu H10", 'Did you mean "h100"?'),
        (f"{SMALL} --gpu-memory 24 --tokens 1B", "Give --gpu or --peak-tflops."),
        (f"{SMALL} --tokens 1B --mfu nan", '"nan" is not a number'),
        (f"{SMALL} --tokens many", "Write 300B, 1.4T or 3e11."),
        ("--layers 2", "the model needs hidden, heads, vocab, seq."),
        ("--preset lama-3-8b", 'Did you mean "llama-3-8b"?'),
        ("--config broken.json", "broken.json:2: this is not JSON"),
        ("--config t5.json", 'the model_type "t5" is not known'),
    ],
)
def test_bad_input_is_refused_with_its_cause(project, monkeypatch, flags, message):
    monkeypatch.chdir(project.folder)
    project.write("broken.json", '{"n_layer": 2,\n oops}')
    project.write("t5.json", '{"model_type": "t5"}')
    done = muster("plan", *flags.split(), status=2)
    assert message in done.err
    assert done.out == ""
