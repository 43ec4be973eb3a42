"""The trainer's command line, and the rules that its sizes must keep."""

from __future__ import annotations

import argparse
import math
import os
from collections.abc import Callable, Sequence

from muster_workloads.options import add_shared, check_attention, positive, whole, world_size
from muster_workloads.rules import ShapeError, must_divide
from muster_workloads.trainer.warning import signal_named


def parse_arguments(words: Sequence[str] | None = None) -> argparse.Namespace:
    """The settings, with every default filled in."""
    parser = _parser()
    arguments = parser.parse_args(words)
    try:
        _check_model(arguments)
        _check_layout(arguments)
        _check_switches(arguments)
    except ShapeError as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    return arguments


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m muster_workloads.gpt",
        description="Train a GPT or a Llama with data, tensor, pipeline and context parallelism.",
    )
    add = parser.add_argument_group("model").add_argument
    add("--arch", choices=("gpt", "llama"), default="gpt")
    add("--layers", type=positive, default=2)
    add("--hidden", type=positive, default=64)
    add("--heads", type=positive, default=4)
    add("--kv-heads", type=positive, help="fewer than --heads is grouped-query attention")
    add("--ffn", type=positive, help="default: 4 x hidden, or for Llama about 8/3 x hidden")
    add("--vocab", type=positive, help="default: what the data needs")

    add = parser.add_argument_group("training").add_argument
    add("--data", help="a text file, or a Megatron .bin/.idx data set (default: generated sums)")
    add("--documents", action="store_true", help="attend only within each document")
    add("--steps", type=positive, default=20)
    add("--seq", type=positive, default=64)
    add("--global-batch", type=positive, help="default: 8 for each rank")
    add("--micro-batch", type=positive, help="default: as large as the pipeline allows")
    add("--lr", type=_number(0, math.inf), default=3e-3)
    add("--warmup", type=whole, default=0, metavar="STEPS", help="over which the rate rises")
    add("--seed", type=int, default=0)

    add = parser.add_argument_group("parallelism and memory").add_argument
    add("--tp", type=positive, default=1, help="tensor-parallel ranks")
    add("--pp", type=positive, default=1, help="pipeline stages")
    add("--cp", type=positive, default=1, help="context-parallel ranks")
    add("--fsdp", action="store_true", help="shard weights, gradients and optimiser (FSDP2)")
    add("--bucket-mib", type=_number(1e-3, 1e6), default=25, help="DDP's gradients per transfer")
    add("--recompute", choices=("none", "sequence", "full"), default="none")
    add("--keep", type=_number(0, 1), help="with `sequence`: the share not recomputed (0.5)")
    add(
        "--offload-optimizer", action="store_true", help="keep fp32 weights and moments on the host"
    )
    add("--no-fused-loss", action="store_true", help="form all logits at once")
    add("--loss-chunk", type=positive, default=1024, metavar="TOKENS")

    add = parser.add_argument_group("output").add_argument
    add("--out", default=os.environ.get("MUSTER_RUN_DIR"), help="default: $MUSTER_RUN_DIR")
    add("--checkpoints", metavar="DIR", help="default: a folder in --out")
    add("--save-every", type=whole, metavar="STEPS", help="0 is never (default: by the clock)")
    add(
        "--save-on",
        type=signal_named,
        default=os.environ.get("MUSTER_WARNING_SIGNAL", "USR1"),
        metavar="SIGNAL",
        help="save and stop at this signal (default: that of slurm.signal, else USR1)",
    )
    add("--profile", type=positive, metavar="STEP", help="write a trace of this step")
    add("--peak-tflops", type=_number(1e-9, math.inf), help="for MFU (default: by device name)")
    add("--attention-flops", choices=("full", "causal"), default="full", help="how to count them")
    add_shared(parser)
    return parser


def _number(least: float, most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= float(text) <= most:
            raise argparse.ArgumentTypeError(f"{text} is not from {least:g} to {most:g}")
        return float(text)

    return number


def _check_model(given: argparse.Namespace) -> None:
    llama = given.arch == "llama"
    given.kv_heads = given.kv_heads or given.heads
    given.ffn = given.ffn or (
        -(-(8 * given.hidden // 3) // 256) * 256 if llama else 4 * given.hidden
    )
    must_divide("--hidden", given.hidden, "--heads", given.heads)
    must_divide("--heads", given.heads, "--kv-heads", given.kv_heads)
    if llama:
        note = ", since rotary positions turn pairs of numbers"
        must_divide(
            "--hidden", given.hidden, "2 x --heads", 2 * given.heads, only_value=True, note=note
        )


def _check_layout(given: argparse.Namespace) -> None:
    ranks, replica = world_size(), given.tp * given.pp * given.cp
    for name in ("heads", "kv_heads", "ffn"):
        must_divide("--" + name.replace("_", "-"), getattr(given, name), "--tp", given.tp)
    must_divide("--layers", given.layers, "--pp", given.pp)
    check_attention(given, given.cp, given.tp)
    must_divide("ranks", ranks, "--tp x --pp x --cp", replica)
    given.dp = ranks // replica
    given.global_batch = given.global_batch or 8 * ranks
    by = "--micro-batch x " * bool(given.micro_batch) + "the data-parallel ranks"
    unit = (given.micro_batch or 1) * given.dp
    must_divide("--global-batch", given.global_batch, by, unit, only_value=True)
    if not given.micro_batch:
        rows = given.global_batch // given.dp
        most = rows if given.pp == 1 else max(1, rows // (4 * given.pp))  # keeps the bubble small
        given.micro_batch = next(size for size in range(most, 0, -1) if rows % size == 0)


def _check_switches(given: argparse.Namespace) -> None:
    if given.keep is not None and given.recompute != "sequence":
        raise ShapeError("--keep goes with --recompute sequence. Add that, or leave it out.")
    if given.profile and not (given.out and given.profile <= given.steps):
        raise ShapeError(f"--profile needs --out, and a step from 1 to {given.steps}.")
    if given.save_every and not (given.out or given.checkpoints):
        raise ShapeError("--save-every needs a folder. Give --checkpoints or --out.")
    if given.recompute != "none" and given.keep is None:
        given.keep = 0.5 if given.recompute == "sequence" else 0.0
