"""`muster bench attention`."""

from __future__ import annotations

from typing import Any

import click

from muster.cli.benches import bench_options, run_bench
from muster.cli.workloads import METHODS, count, length, several, workload_options

_LAYOUTS = ("zigzag", "striped", "contiguous")


@click.command("attention", short_help="Time the ways to split attention across ranks.")
@click.option(
    "--method",
    "--attention",
    type=several(click.Choice(METHODS)),
    metavar="NAME,...",
    default=",".join(METHODS),
    show_default=True,
)
@click.option(
    "--seq",
    type=several(length),
    metavar="N,...",
    help="As in 128K,1M.  [default: 8K a rank; 512 on CPUs]",
)
@click.option(
    "--layout",
    type=several(click.Choice(_LAYOUTS)),
    metavar="NAME,...",
    help=f"Some of {', '.join(_LAYOUTS)}.  [default: zigzag]",
)
@click.option("--batch", type=count, metavar="N", help="[default: 1]")
@click.option("--heads", type=count, metavar="N", help="[default: 32; 4 on CPUs]")
@click.option("--kv-heads", type=count, metavar="N", help="[default: --heads]")
@click.option("--head-size", type=count, metavar="N", help="[default: 128]")
@click.option("--mask", type=click.Choice(["causal", "full"]), help="[default: causal]")
@click.option("--window", type=count, metavar="N", help="Attend only to keys less than N away.")
@click.option("-n", "--iters", type=count, metavar="N", help="Timed passes.  [default: 5]")
@workload_options
@bench_options
def command(extra: tuple[str, ...], **flags: Any) -> None:
    """Time attention over one sequence that all ranks share: forward and backward time, TFLOP/s,
    bytes sent and peak memory, for each method and length.

    Flags after -- go to `python -m muster_workloads.attention`.

    \b
    Examples:
      muster bench attention -w 'gpu[01-04]' --seq 128K,512K,1M
      muster bench attention --ranks-per-node 2 --method burst,ring -- --no-overlap
    """
    from muster.api.bench.workloads import attention_keys

    run_bench("attention", attention_keys(extra, flags), flags)
