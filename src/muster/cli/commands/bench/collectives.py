"""`muster bench collectives`."""

from __future__ import annotations

import re
from typing import Any

import click

from muster.cli.benches import bench_options, run_bench
from muster.core.errors import suggest

_ALL = "all_reduce,all_gather,reduce_scatter,broadcast,reduce,all_to_all,sendrecv"
_TOOLS = ("torch", "nccl-tests", "rccl-tests", "hccl_demo")
_SWEEP = ("min_bytes", "max_bytes", "factor", "iters", "warmup", "dtype")
_TOOL = ("names", "device", "backend", "tool", "tool_dir", "no_mpi", "library")


def _size(text: str) -> int:
    if not (match := re.fullmatch(r"([1-9][0-9]{0,14}) ?([kmg]?)(i?b)?", text.lower())):
        raise ValueError(f'"{text}" is not a size. Write 4096, 64K, 8M or 1G.')
    return int(match[1]) * {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}[match[2]]


def _names(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> list[str]:
    known = _ALL.split(",")
    names = [name.strip() for name in ",".join(values or ["all"]).split(",")]
    for name in names:
        if name not in (*known, "all"):
            raise click.BadParameter(f'"{name}" is not a collective. {suggest(name, known)}')
    return known if "all" in names else list(dict.fromkeys(names))


@click.command("collectives", short_help="Time all_reduce and the other collectives.")
@click.option(
    "--collective",
    "names",
    multiple=True,
    callback=_names,
    metavar="NAMES",
    help=f"Some of {_ALL.replace(',', ', ')}.  [default: all]",
)
@click.option("-b", "--min-bytes", type=_size, metavar="SIZE", help="[default: 1K]")
@click.option("-e", "--max-bytes", type=_size, metavar="SIZE", help="[default: 1G; 16M on CPUs]")
@click.option(
    "-f", "--factor", type=click.IntRange(min=2), default=2, metavar="N", help="Between sizes."
)
@click.option("-n", "--iters", type=click.IntRange(min=1), metavar="N", help="Timed calls.")
@click.option("--warmup", type=click.IntRange(min=0), metavar="N", help="Calls before those.")
@click.option(
    "--dtype", type=click.Choice(["float", "half", "bfloat16", "double", "int32"]), default="float"
)
@click.option("--no-check", is_flag=True, help="Do not verify the values.")
@click.option("--device", type=click.Choice(["cpu", "cuda", "hpu"]), help="[default: detected]")
@click.option("--backend", metavar="NAME", help="torch.distributed's.  [default: by the device]")
@click.option("--tool", type=click.Choice(_TOOLS), default="torch", help="What to run.")
@click.option("--tool-dir", metavar="DIR", help="The tool's folder on the nodes.  [default: PATH]")
@click.option("--no-mpi", is_flag=True, help="For nccl-tests built without MPI: one node only.")
@click.option(
    "--library",
    multiple=True,
    metavar="'NAME [FILE.so] [VAR=VALUE]...'",
    help="A library to compare, with what to preload and to set for it.",
)
@bench_options
def command(no_check: bool, **flags: Any) -> None:
    """Time the collectives over a range of sizes, and verify their results.

    algbw and busbw are defined as in nccl-tests. The built-in tool needs only PyTorch.

    \b
    Examples:
      muster bench collectives -w 'gpu[01-04]' --collective all_reduce -e 4G
      muster bench collectives --tool nccl-tests --tool-dir /opt/nccl-tests/build \\
        --library stock --library 'ours /opt/ours/libnccl.so NCCL_ALGO=Ring'
    """
    from muster.api.bench.collectives import Sweep, collective_keys
    from muster.cli.views.collectives import print_sizes

    sweep = Sweep(**{name: flags.pop(name) for name in _SWEEP}, check=not no_check)
    keys = collective_keys(sweep, flags["nodes"], **{name: flags.pop(name) for name in _TOOL})
    run_bench("collectives", keys, flags, print_sizes)
