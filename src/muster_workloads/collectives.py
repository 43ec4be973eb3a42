"""Times torch.distributed's collectives over a range of sizes, and prints nccl-tests' table.

python -m muster_workloads.collectives --collective all_reduce,all_gather --max-bytes 1G
"""

from __future__ import annotations

import argparse
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path

from muster_workloads.startup import importing_torch

with importing_torch():
    import torch
    import torch.distributed as dist

    from muster_workloads.collectives_cases import COLLECTIVES, Case, Collective, Values
    from muster_workloads.world import World, join

_TYPES = {
    "float": torch.float32,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "double": torch.float64,
    "int32": torch.int32,
}
_ROW = "{:>12}  {:>12}  {:>8}  {:>6}  {:>6}  {:>11}  {:>11}  {:>11}  {:>6}"
_COLUMNS = ("size", "count", "type", "redop", "root", "time", "algbw", "busbw", "#wrong")
_UNITS = ("(B)", "(elements)", "", "", "", "(us)", "(GB/s)", "(GB/s)", "")
_SECONDS_PER_SIZE = 1.0


def main(argv: Sequence[str] | None = None) -> None:
    options = _parse(argv)
    _check_preloads()
    with join(options.device, options.backend) as world:
        # torch may bind NCCL's functions as it loads, and then call none of them.
        if world.backend in ("gloo", "mpi") and (library := os.environ.get("MUSTER_LIBRARY")):
            raise SystemExit(f"the back end is {world.backend}, and not {library.strip()}.")
        sizes = _sizes(options, world)
        _say(world, f"# {world.size} ranks, backend {world.backend}, device {world.device.type}")
        _say(world, f"# torch {torch.__version__}" + "".join(f", {lib}" for lib in _libraries()))
        wrong = sum(_sweep(COLLECTIVES[name], sizes, options, world) for name in options.collective)
    if wrong:
        raise SystemExit(f"{wrong:,} values came out wrong. Suspect the library or the hardware.")


def _sweep(kind: Collective, sizes: list[int], options: argparse.Namespace, world: World) -> int:
    """Returns the number of wrong values."""
    values = Values(world, _TYPES[options.dtype])
    unit = _TYPES[options.dtype].itemsize * (world.size if kind.split else 1)
    counts = [count for count in dict.fromkeys(size // unit for size in sizes) if count]
    if not counts:
        raise SystemExit(f"{kind.test_name} needs at least {unit} bytes here. Raise --max-bytes.")
    _say(world, f"# Collective test starting: {kind.test_name}")
    for heading in (_COLUMNS, _UNITS):
        _say(world, "#" + _ROW.format(*heading)[1:].rstrip())
    all_wrong, bandwidths = 0, []
    for count in counts:
        seconds = _time(kind.build(world, values, count), options, world)
        # On fresh buffers, since the timed calls have summed in place again and again.
        wrong = _verify(kind.build(world, values, count), world) if options.check else None
        all_wrong += wrong or 0
        algbw = count * unit / seconds / 1e9
        bandwidths.append(algbw * kind.bus_factor(world.size))
        what = (options.dtype, "sum" if kind.sums else "none", 0 if kind.rooted else -1)
        figures = (f"{seconds * 1e6:.2f}", _decimal(algbw), _decimal(bandwidths[-1]))
        verdict = "N/A" if wrong is None else wrong
        _say(world, _ROW.format(count * unit, count, *what, *figures, verdict))
    _say(world, f"# Out of bounds values : {all_wrong} {'FAILED' if all_wrong else 'OK'}")
    _say(world, f"# Avg bus bandwidth    : {_decimal(sum(bandwidths) / len(bandwidths))}")
    _say(world, f"# Collective test concluded: {kind.test_name}")
    return all_wrong


def _time(case: Case, options: argparse.Namespace, world: World) -> float:
    """The seconds that one call takes on the slowest rank."""

    def mean_of(calls: int) -> float:
        # Reading the result of a reduction is a barrier on every back end, and drains the device.
        over_ranks(0.0, dist.ReduceOp.MAX, world)
        began = time.perf_counter()
        for _ in range(calls):
            case.call()
        world.synchronize()
        return over_ranks((time.perf_counter() - began) / calls, dist.ReduceOp.MAX, world)

    warm = mean_of(options.warmup) if options.warmup else 0.0
    slow = options.iters is None and warm > _SECONDS_PER_SIZE / 20
    return mean_of(max(3, int(_SECONDS_PER_SIZE / warm)) if slow else options.iters or 20)


def _verify(case: Case, world: World) -> int:
    case.call()
    return int(over_ranks(case.wrong(), dist.ReduceOp.SUM, world))


def over_ranks(value: float, how: dist.ReduceOp.RedOpType, world: World) -> float:
    shared = torch.tensor([value], dtype=torch.float32, device=world.device)
    dist.all_reduce(shared, how)
    return shared.item()


def _sizes(options: argparse.Namespace, world: World) -> list[int]:
    usual = 16 << 20 if world.device.type == "cpu" else 1 << 30
    most = options.max_bytes or max(usual, options.min_bytes or 0)
    sizes = [options.min_bytes or min(1024, most)]
    while sizes[-1] * options.factor <= most:
        sizes.append(sizes[-1] * options.factor)
    return sizes


def _decimal(value: float) -> str:
    """Five significant digits or more, since nccl-tests' two decimals show a slow link as 0."""
    return f"{value:.{max(2, 4 - int(f'{value:e}'.partition('e')[2]))}f}"


def _mapped_files() -> set[str]:
    maps = Path("/proc/self/maps")
    lines = maps.read_text(errors="replace").splitlines() if maps.exists() else []
    return {line[line.index("/") :] for line in lines if "/" in line}


def _libraries() -> list[str]:
    return sorted(path for path in _mapped_files() if re.search(r"/lib[nrh]ccl[^/]*$", path))


def _check_preloads() -> None:
    """The loader only warns of a library that it cannot load, and the stock one would be timed."""
    mapped = _mapped_files()
    for library in re.split("[: ]", os.environ.get("LD_PRELOAD", "")):
        plain_path = "/" in library and "$" not in library
        if mapped and plain_path and os.path.realpath(library) not in mapped:
            raise SystemExit(f"LD_PRELOAD names {library}, which this process could not load.")


def _say(world: World, line: str) -> None:
    if world.rank == 0:
        print(line, flush=True)


def _bytes(text: str) -> int:
    match = re.fullmatch(r"([1-9][0-9]*) ?([kmg]?)(i?b)?", text.lower())
    if not match:
        raise argparse.ArgumentTypeError(f'"{text}" is not a size. Write 4096, 64K, 8M or 1G.')
    return int(match[1]) << 10 * " kmg".index(match[2] or " ")


def _names(text: str) -> list[str]:
    names = list(COLLECTIVES) if text == "all" else text.split(",")
    if unknown := [name for name in names if name not in COLLECTIVES]:
        known = ", ".join(COLLECTIVES)
        raise argparse.ArgumentTypeError(f'"{unknown[0]}" is none of {known}, or all.')
    return names


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m muster_workloads.collectives", description=__doc__)
    add = parser.add_argument
    add("--collective", type=_names, default=["all_reduce"], help="names with commas, or all")
    add("-b", "--min-bytes", type=_bytes, help="default: 1K")
    add("-e", "--max-bytes", type=_bytes, help="default: 1G on accelerators, else 16M")
    add("-f", "--factor", type=int, default=2, help="from each size to the next")
    add("-n", "--iters", type=int, help="timed calls; default: 20, or fewer where they are slow")
    add("--warmup", type=int, default=5, help="calls before the timed ones")
    add("--dtype", choices=_TYPES, default="float")
    add("--no-check", dest="check", action="store_false", help="do not verify the values")
    add("--device", choices=("auto", "cpu", "cuda", "hpu"), default="auto")
    add("--backend", help="default: nccl, hccl or gloo, by the device")
    options = parser.parse_args(argv)
    for name, least in (("factor", 2), ("iters", 1), ("warmup", 0)):
        if getattr(options, name) is not None and getattr(options, name) < least:
            parser.error(f"--{name} must be {least} or more.")
    if options.min_bytes and options.max_bytes and options.min_bytes > options.max_bytes:
        parser.error("--min-bytes is above --max-bytes.")
    return options


if __name__ == "__main__":
    main()
