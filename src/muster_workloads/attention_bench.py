"""Time context-parallel attention alone, with all ranks sharing one sequence."""

from __future__ import annotations

import argparse
import math
import statistics
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from muster_workloads import options
from muster_workloads.attention import Mask
from muster_workloads.attention.placement import Share
from muster_workloads.figures import GIB, format_result, tensor_peak_gib
from muster_workloads.options import positive, whole
from muster_workloads.rules import ShapeError, must_divide
from muster_workloads.world import World, choose_device, join

_BACKWARD = 2.5  # times the forward pass's FLOPs, as FlashAttention counts them


def parse_arguments(words: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m muster_workloads.attention", description=__doc__)
    add = parser.add_argument
    add("--seq", type=positive, help="default: 8192 for each rank, or 512 on CPUs")
    add("--batch", type=positive, default=1)
    add("--heads", type=positive, help="default: 32, or 4 on CPUs, raised to divide by the ranks")
    add("--kv-heads", type=positive, help="fewer than --heads is grouped-query attention")
    add("--head-size", type=positive, default=128)
    add("--mask", choices=("causal", "full"), default="causal")
    add("--documents", type=positive, metavar="N", help="cut the sequence into N equal documents")
    add("--iters", type=positive, default=5)
    add("--warmup", type=whole, default=1)
    options.add_shared(parser)
    given, ranks = parser.parse_args(words), options.world_size()
    on_cpu = choose_device(given.device)[0].type == "cpu"
    given.seq = given.seq or ranks * (512 if on_cpu else 8192)
    given.heads = given.heads or math.lcm(4 if on_cpu else 32, ranks)
    given.kv_heads = given.kv_heads or given.heads
    try:
        must_divide("--heads", given.heads, "--kv-heads", given.kv_heads)
        options.check_attention(given, ranks)
    except ShapeError as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    return given


class Trial:
    """Every rank makes the same calls."""

    def __init__(self, given: argparse.Namespace, world: World) -> None:
        self._given, self._world = given, world
        numbers = given.batch * given.heads * given.seq // world.size * given.head_size
        compiled = options.choose_compiling(given.compile, world.device, numbers)
        self._context = options.context_parallel(given, world.size, 1, compiled)
        ids = torch.arange(given.seq) * given.documents // given.seq if given.documents else None
        self._mask = Mask(given.mask == "causal", given.window, ids)
        self.dtype = options.choose_dtype(given.dtype, world.device)
        torch.manual_seed(world.rank)
        *qkv, self._grad = map(self._noise, (given.heads, *[given.kv_heads] * 2, given.heads))
        self._qkv = [tensor.requires_grad_() for tensor in qkv]

    def run(self) -> tuple[float, ...]:
        """The seconds forward and backward, then the bytes sent in each, of the worst rank."""
        began, before = self._start(), self._context.sent_bytes
        q, k, v = self._qkv
        out = self._context.attention(q, k, v, self._mask)
        self._world.synchronize()
        forward, between = time.perf_counter() - began, self._context.sent_bytes
        began = self._start()
        torch.autograd.grad(out, self._qkv, self._grad)
        self._world.synchronize()
        sent = between - before, self._context.sent_bytes - between
        return self._worst(forward, time.perf_counter() - began, *sent)

    def memory_gib(self) -> float:
        """With the inputs. It takes a pass of its own, since counting slows a CPU down."""
        inputs = sum(tensor.nbytes for tensor in (*self._qkv, self._grad)) / GIB
        return self._worst(inputs + tensor_peak_gib(self.run, self._world.device))[0]

    def forward_flops(self) -> float:
        """Of all ranks, for the pairs of query and key that the mask allows."""
        given, pairs = self._given, 0.0
        everything = Share("contiguous", 1, 0, given.seq, given.seq)
        for _, rows, columns, shape in self._mask.tiles(everything, everything):
            width = columns.stop - columns.start
            pairs += (rows.stop - rows.start) * (width if shape == "full" else (width + 1) / 2)
        return float(4 * given.batch * given.heads * given.head_size * pairs)

    def _noise(self, heads: int) -> Tensor:
        given, world = self._given, self._world
        size = (given.batch, heads, given.seq // world.size, given.head_size)
        return torch.randn(size, dtype=self.dtype, device=world.device)

    def _start(self) -> float:
        self._world.gather([0])
        return time.perf_counter()

    def _worst(self, *numbers: float) -> tuple[float, ...]:
        rows = self._world.gather([round(number * 1e6) for number in numbers], torch.int64)
        return tuple(max(column) / 1e6 for column in zip(*rows, strict=True))


def measure(given: argparse.Namespace, world: World) -> dict[str, float]:
    trial = Trial(given, world)
    rounds = [trial.run() for _ in range(given.warmup + given.iters)][given.warmup :]
    forward, backward, *sent = map(statistics.median, zip(*rounds, strict=True))
    tera = trial.forward_flops() / world.size / 1e12
    return {
        "forward_ms": forward * 1e3,
        "backward_ms": backward * 1e3,
        "step_time_ms": (forward + backward) * 1e3,
        "forward_tflops": tera / forward,
        "backward_tflops": _BACKWARD * tera / backward,
        "tflops_per_gpu": (1 + _BACKWARD) * tera / (forward + backward),
        "forward_sent_bytes": round(sent[0]),
        "backward_sent_bytes": round(sent[1]),
        "memory_gib": trial.memory_gib(),
    }


def main() -> None:
    given = parse_arguments()
    with join(given.device) as world:
        figures = measure(given, world)
        if world.rank == 0:
            print(
                f"{given.attention} attention over {given.seq:,} tokens on {world.size} ranks, "
                f"with {given.heads} heads of {given.head_size}, over {world.backend}"
            )
            print(format_result(figures), flush=True)
