"""The trainer's data, its output files, its refusals, and its agreement with `muster plan`."""

import json
import struct

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from muster.sizing.request import Request
from muster_workloads.devices import DEVICES
from workloads.logs import SMALL, column
from workloads.ranks import on_ranks


def megatron_data(prefix, documents, code=8, letter="H"):
    """Each document is one sequence. Code 8 is uint16, and 4 is int32."""
    count, width = len(documents), struct.calcsize(letter)
    lengths = list(map(len, documents))
    offsets = [width * sum(lengths[:number]) for number in range(count)]
    tokens = [token for document in documents for token in document]
    prefix.with_suffix(".bin").write_bytes(struct.pack(f"<{len(tokens)}{letter}", *tokens))
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, code, count, count + 1)
    tables = struct.pack(f"<{count}i{2 * count + 1}q", *lengths, *offsets, *range(count + 1))
    prefix.with_suffix(".idx").write_bytes(header + tables)


def test_a_megatron_data_set_trains_as_the_same_text_does(tmp_path):
    documents = [f"Paragraph {number} of café.\n\n".encode() for number in range(40)]
    (tmp_path / "text").write_bytes(b"".join(documents))
    megatron_data(tmp_path / "short", documents)
    megatron_data(tmp_path / "wide", documents, 4, "i")
    names = ("text", "short", "wide.bin", "short.idx")
    commands = [f"{SMALL} --steps 3 --data {tmp_path}/{name}" for name in names]
    masked = [f"{command} --documents" for command in commands[:2]]
    *plain, text, indexed = map(column, on_ranks(1, "training.train", *commands, *masked)[0])
    assert plain == [plain[0]] * 4
    assert text == indexed != plain[0]


def test_it_writes_scalars_a_flops_log_and_a_trace(project):
    out = project.folder
    flags = f"{SMALL} --out {out} --steps 3 --profile 2 --peak-tflops 1 --save-every 0"
    (log,), _ = on_ranks(2, "training.train", flags)
    events = EventAccumulator(str(out / "tensorboard")).Reload()
    for name in ("loss", "tokens_per_s", "tflops_per_gpu", "mfu", "memory_gib"):
        scalars = {event.step: event.value for event in events.Scalars(name)}
        assert scalars == pytest.approx(dict(enumerate(column(log, name), 1)), rel=1e-4)
    (profile,) = project.muster("parse", "flops.log", "--json").json["records"]
    for name in ("step_time_ms", "tflops_per_gpu"):
        assert profile[name] == pytest.approx(column(log, name)[-1], rel=2e-3)
    for rank in (0, 1):
        trace = json.loads((out / f"trace-rank-{rank}.json").read_text())["traceEvents"]
        assert any("attention" in event.get("name", "") for event in trace)


def test_plan_counts_what_the_trainer_builds():
    models = [
        {"layers": 3, "hidden": 48, "heads": 6, "vocab": 300, "seq": 40},
        {"layers": 2, "hidden": 48, "heads": 6, "kv_heads": 3, "ffn": 100, "vocab": 256, "seq": 8},
    ]
    models += [model | {"arch": "llama"} for model in models]
    words = ([f"--{k.replace('_', '-')}={v}" for k, v in model.items()] for model in models)
    (counts,) = on_ranks(1, "training.counts", *map(" ".join, words))
    for sizes, (real, logged, flops) in zip(models, counts, strict=True):
        model, seq = Request(**sizes).model()
        assert real == logged == model.parameters
        assert flops == 8 * seq * model.flops_per_token(seq)


def test_the_trainer_and_plan_know_the_same_peaks():
    peaks = {device.name: device.peak_tflops for device in DEVICES if device.bf16}
    peaks |= {"NVIDIA H200 NVL": 835, "NVIDIA A100-SXM4-40GB MIG 1g.5gb": None}
    assert on_ranks(1, "training.peaks", *peaks) == [list(peaks.values())]


def test_bad_sizes_are_refused_with_the_rule_and_values_that_work():
    wanted = {
        "--hidden 50": "--hidden (50) must divide by --heads (4). Try --hidden 48 or 52, or",
        "--tp 3": "--heads (4) must divide by --tp (3). Try --heads 3 or 6, or --tp 2 or 4.",
        "--pp 2 --layers 3": "--layers (3) must divide by --pp (2). Try --layers 2 or 4, or",
        "--cp 2 --seq 30": "since the zigzag layout gives two chunks",
        "--cp 2 --attention ulysses --heads 1": "--attention burst or ring has no such rule",
        "--tp 4": "ranks (2) must divide by --tp x --pp x --cp (4). Try ranks 4, or",
        "--global-batch 5": "Try --global-batch 4 or 6.",
        "--keep 0.5": "--keep goes with --recompute sequence",
        "--save-every 5": "--save-every needs a folder",
        "--save-on KILL": "not a signal that can be caught",
        "--steps 0": "0 is not a whole number of 1 or more",
    }
    messages, _ = on_ranks(2, "training.refusals", *wanted)
    for part, message in zip(wanted.values(), messages, strict=True):
        assert part in message


def test_bad_data_is_refused_with_its_cause(tmp_path):
    (tmp_path / "empty").touch()
    for name in ("good", "cut", "other", "alone"):
        megatron_data(tmp_path / name, [[700] * 100])
    (tmp_path / "cut.bin").write_bytes(b"ab" * 80)
    (tmp_path / "other.idx").write_text("not an index at all, though long enough to be one")
    (tmp_path / "alone.idx").unlink()
    wanted = {
        "absent": "No such file or directory",
        "": "Is a directory",
        "empty": "has 0 bytes, and --seq 64 needs more",
        "cut": "describes 200 bytes, but its .bin has 160",
        "other": "is not the index of a Megatron data set",
        "alone": "alone.idx: No such file",
        "good --vocab 512": "has the token 700, which --vocab 512 lacks",
    }
    (messages,) = on_ranks(1, "training.refusals", *(f"--data {tmp_path}/{x}" for x in wanted))
    for part, message in zip(wanted.values(), messages, strict=True):
        assert part in message


def test_a_layout_that_an_older_torch_gets_wrong_is_refused():
    commands = ("--fsdp", "--pp 2 --steps 1")
    messages, _ = on_ranks(2, "training.refusals_under", "2.8.0a0+vendor", *commands)
    assert messages == [
        "--fsdp on CPUs needs PyTorch 2.9 or newer, and this is 2.8.0a0+vendor.",
        "accepted",
    ]
