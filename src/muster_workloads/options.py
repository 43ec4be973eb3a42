"""What the trainer's and the attention benchmark's command lines share."""

from __future__ import annotations

import argparse
import os

import torch
import torch.distributed as dist

from muster_workloads.attention import LAYOUTS, METHODS, ContextParallel
from muster_workloads.attention.parallel import check_length, team_size
from muster_workloads.rules import must_divide

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
# Numbers in a layer's input. Below this, a step waits for Python and not for the GPU.
_WORTH_COMPILING = 1 << 20


def whole(text: str, least: int = 0) -> int:
    if not (text.isascii() and text.isdigit()) or int(text) < least:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number of {least} or more")
    return int(text)


def positive(text: str) -> int:
    return whole(text, 1)


def add_shared(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", choices=("auto", "cpu", "cuda", "hpu"), default="auto")
    add("--dtype", choices=DTYPES, help="default: bf16 on accelerators that have it, else fp32")
    add(
        "--compile",
        action=argparse.BooleanOptionalAction,
        help="use torch.compile (default: on GPUs, but for tiny sizes)",
    )
    add = parser.add_argument_group("attention").add_argument
    add("--attention", "--method", choices=METHODS, default="burst")
    add("--layout", choices=LAYOUTS, default="zigzag", help="which tokens each rank holds")
    add("--ulysses", type=positive, metavar="N", help="ranks that trade heads for tokens")
    add("--window", type=positive, metavar="N", help="attend only to keys less than N away")
    add("--node-size", type=positive, metavar="N", help="default: $LOCAL_WORLD_SIZE")
    add("--head-groups", type=positive, metavar="N", help="that circulate in turn (up to 8)")
    add("--no-double-ring", action="store_true", help="one flat ring through all nodes")
    add("--no-overlap", action="store_true", help="finish each transfer before computing")


def world_size() -> int:
    """Known before joining, so that bad sizes are refused without waiting for anyone."""
    return int(os.environ.get("WORLD_SIZE", "1")) if "RANK" in os.environ else 1


def choose_dtype(wanted: str | None, device: torch.device) -> torch.dtype:
    if wanted:
        return DTYPES[wanted]
    old = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    return torch.float32 if old or device.type == "cpu" else torch.bfloat16


def choose_compiling(wanted: bool | None, device: torch.device, numbers: int) -> bool:
    return device.type == "cuda" and numbers >= _WORTH_COMPILING if wanted is None else wanted


def check_attention(arguments: argparse.Namespace, ranks: int, tp: int = 1) -> None:
    """`ranks` share each sequence. Fills in `arguments.ulysses`."""
    method = arguments.attention
    if arguments.node_size:
        must_divide("the ranks", world_size(), "--node-size", arguments.node_size)
    team = arguments.ulysses or team_size(method, ranks, _per_node(arguments, ranks, tp))
    must_divide("the context-parallel ranks", ranks, "--ulysses", team)
    by = "the Ulysses ranks" if tp == 1 else "--tp x the Ulysses ranks"
    note = "; --attention burst or ring has no such rule"
    must_divide("--heads", arguments.heads, by, team * tp, only_value=True, note=note)
    check_length(arguments.seq, ranks, team, arguments.layout, "--seq")
    arguments.ulysses = team


def context_parallel(
    arguments: argparse.Namespace, ranks: int, tp: int, compiled: bool
) -> ContextParallel:
    """All ranks call this. Those that share a sequence stand `tp` apart."""
    if ranks == 1:
        return ContextParallel(compiled=compiled)
    members = torch.arange(dist.get_world_size()).view(-1, ranks, tp).mT.flatten(0, 1).tolist()
    per_node = None if arguments.no_double_ring else _per_node(arguments, ranks, tp)
    groups = [dist.new_subgroups_by_enumeration(members)[0] for _ in range(2 if per_node else 1)]  # type: ignore[no-untyped-call]
    return ContextParallel(
        groups[0],
        arguments.attention,
        arguments.layout,
        ulysses=arguments.ulysses,
        node_size=per_node,
        network_group=groups[-1],
        overlap=not arguments.no_overlap,
        head_groups=arguments.head_groups,
        compiled=compiled,
    )


def _per_node(arguments: argparse.Namespace, ranks: int, tp: int) -> int | None:
    """How many of `ranks` each node has, if they fill several nodes with several each."""
    on_node = arguments.node_size or int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    count, rest = divmod(on_node, tp)
    return count if not rest and 1 < count < ranks and ranks % count == 0 else None
