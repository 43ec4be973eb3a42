"""`muster bench train`."""

from __future__ import annotations

from typing import Any

import click

from muster.cli.benches import bench_options, run_bench
from muster.cli.workloads import METHODS, count, length, several, workload_options

_COUNTS = several(count)


@click.command("train", short_help="Time real training under each parallel layout.")
@click.option("--preset", metavar="NAME", help="A dense model that `muster plan` knows.")
@click.option("--arch", type=click.Choice(["gpt", "llama"]), help="[default: gpt]")
@click.option("--layers", type=count, metavar="N", help="[default: 4]")
@click.option("--hidden", type=count, metavar="N", help="[default: 128]")
@click.option("--heads", type=count, metavar="N", help="[default: 4]")
@click.option("--kv-heads", type=count, metavar="N", help="[default: --heads]")
@click.option("--ffn", type=count, metavar="N", help="[default: the usual for --arch]")
@click.option("--vocab", type=count, metavar="N", help="[default: 256]")
@click.option("--seq", type=several(length), metavar="N,...", help="As in 4K,32K.  [default: 128]")
@click.option("--tp", type=_COUNTS, metavar="N,...", help="Tensor-parallel ranks.")
@click.option("--pp", type=_COUNTS, metavar="N,...", help="Pipeline stages.")
@click.option("--cp", type=_COUNTS, metavar="N,...", help="Context-parallel ranks.")
@click.option("--global-batch", type=_COUNTS, metavar="N,...", help="[default: 8 for each rank]")
@click.option(
    "--micro-batch",
    type=_COUNTS,
    metavar="N,...",
    help="[default: 1 with a preset, else the largest]",
)
@click.option(
    "--attention",
    "--method",
    type=several(click.Choice(METHODS)),
    metavar="NAME,...",
    help=f"Some of {', '.join(METHODS)}.  [default: burst]",
)
@click.option(
    "--recompute",
    type=several(click.Choice(["none", "sequence", "full"])),
    metavar="KIND,...",
    help="Some of none, sequence, full.  [default: none]",
)
@click.option("--fsdp", is_flag=True, help="Shard weights, gradients and optimiser.")
@click.option("--steps", type=count, default=10, metavar="N", help="[default: 10]")
@click.option(
    "--peak-tflops",
    type=click.FloatRange(min=1e-9, max=1e9),
    metavar="X",
    help="Of one device, for MFU.  [default: by its name]",
)
@workload_options
@bench_options
def command(preset: str | None, fsdp: bool, extra: tuple[str, ...], **flags: Any) -> None:
    """Train a GPT or a Llama for a few steps: step time, tokens/s, TFLOP/s, MFU and peak memory.

    Values with commas are swept, and impossible layouts are skipped. The default model suits a
    CPU, so give GPUs a --preset. Flags after -- go to `python -m muster_workloads.gpt`.

    \b
    Examples:
      muster bench train -w 'gpu[01-02]' --preset llama-2-7b --fsdp --tp 1,2,4
      muster bench train --ranks-per-node 2 --cp 2 --attention burst,ring --seq 256
    """
    from muster.api.bench.workloads import train_keys

    run_bench("train", train_keys(preset, fsdp, extra, flags), flags)
