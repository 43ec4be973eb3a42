"""`muster bench attention` and `train`, and the figures that they report."""

import pytest

from project import Project
from workloads.ranks import on_ranks

TWO = ("--ranks-per-node", "2", "--env", "OMP_NUM_THREADS=1")


def test_bench_attention_reports_time_bytes_and_memory(project):
    flags = "--method burst --seq 256 --heads 2 --head-size 64 -n 2 --json -- --warmup 0"
    (run,) = project.muster("bench", "attention", *TWO, *flags.split()).runs
    figures, shard = run["metrics"], 2 * 128 * 64 * 4
    assert run["params"] == {"method": "burst", "seq": 256}
    assert figures["forward_sent_bytes"] == 2 * shard
    assert figures["backward_sent_bytes"] == 3 * shard + 2 * shard / 64
    assert 8 * shard < figures["memory_gib"] * 2**30 < 30 * shard
    flops = 3.5 * 4 * 2 * 64 * (256 * 257 / 2) / 2
    assert figures["tflops_per_gpu"] * figures["step_time_ms"] == pytest.approx(flops / 1e9, 1e-3)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("train"))
    flags = "--hidden 32 --layers 2 --seq 32 --cp 2,3 --steps 3 --peak-tflops 0.5 --json"
    flags += f" --out {project.out} --env PYTHONPROFILEIMPORTTIME=1"
    done = project.muster("bench", "train", *TWO, *flags.split())
    return done, project.log(done.runs[0]["id"]).read_text()


def test_a_small_run_on_two_ranks_imports_none_of_torchs_slow_parts(trained):
    imported = {line.split("|")[-1].strip() for line in trained[1].splitlines()}
    assert "torch.nn" in imported
    assert not imported & {"torch._dynamo", "torch.distributed.tensor", "sympy"}


def test_bench_train_skips_what_is_impossible_and_measures_the_rest(trained):
    done, _ = trained
    ran, skipped = done.runs
    assert (ran["status"], skipped["status"]) == ("ok", "skipped")
    assert "seq (32) must divide by 2 x cp (6). Try seq 30 or 36." in done.err
    figures = ran["metrics"]
    assert figures["mfu"] == pytest.approx(200 * figures["tflops_per_gpu"], rel=1e-3)
    assert figures["step"] == 3 and figures["memory_gib"] > 0 and figures["tokens_per_s"] > 0
    assert "iter_latency_ms" not in figures


@pytest.mark.parametrize(
    "words, message",
    [
        ("attention --seq 1K,long", '"long" is not a length'),
        ("attention --method burst,flash", "'flash' is not one of"),
        ("attention --heads 6 --kv-heads 4", "Try kv_heads 3 or 6."),
        ("train --preset mixtral-8x7b", "mixture of experts"),
        ("train --hidden 30", "Try hidden 28 or 32, or heads 3 or 5."),
    ],
)
def test_bad_flags_start_nothing(project, words, message):
    assert message in project.muster("bench", *words.split(), status=2).err
    assert not list(project.folder.iterdir())


def test_flops_count_the_pairs_that_the_mask_allows():
    base = "--seq 64 --heads 1 --head-size 1"
    masks = ("--mask full", "", "--window 8", "--mask full --documents 4")
    (flops,) = on_ranks(1, "measuring.attention_flops", *(f"{base} {mask}" for mask in masks))
    assert flops == [4 * pairs for pairs in (64 * 64, 64 * 65 / 2, 64 * 8 - 28, 4 * 16 * 16)]


def test_attention_memory_about_halves_when_the_ranks_double():
    flags = "--seq 512 --heads 16 --head-groups 16"
    one, two, four = (on_ranks(n, "measuring.attention_memory", flags)[0][0] for n in (1, 2, 4))
    assert two < 0.55 * one and four < 0.55 * two


def test_the_fused_loss_and_checkpointing_save_memory():
    base = "--layers 8 --hidden 32 --heads 1 --seq 512 --global-batch 1"
    wide = f"{base} --vocab 8000"
    commands = [f"{wide} --no-fused-loss", f"{wide} --loss-chunk 64"]
    commands += [f"{base} --recompute {kind}" for kind in ("none", "sequence", "full")]
    ((plain, fused, none, sequence, full),) = on_ranks(1, "measuring.pass_memory", *commands)
    assert plain - fused > 512 * 8000 * 4 / 2**30  # more than one copy of the logits
    assert full < sequence < none / 3
