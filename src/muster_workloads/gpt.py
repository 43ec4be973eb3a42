"""Train a GPT on a text file, data-parallel over all ranks: `python -m muster_workloads.gpt`."""

from __future__ import annotations

import argparse
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from muster_workloads.data import VOCAB, Corpus
from muster_workloads.model import GPT, Shape
from muster_workloads.world import World, join


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number of 1 or more")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m muster_workloads.gpt", description=__doc__)
    parser.add_argument("--data", help="a text file (default: generated sums)")
    parser.add_argument("--steps", type=_positive, default=20)
    parser.add_argument("--seq", type=_positive, default=64)
    parser.add_argument("--layers", type=_positive, default=2)
    parser.add_argument("--hidden", type=_positive, default=64)
    parser.add_argument("--heads", type=_positive, default=4)
    parser.add_argument("--global-batch", type=_positive, help="default: 8 for each rank")
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", choices=("auto", "cpu", "cuda", "hpu"), default="auto")
    arguments = parser.parse_args()
    if arguments.hidden % arguments.heads:
        parser.error(f"--hidden {arguments.hidden} must divide by --heads {arguments.heads}")
    return arguments


def train(arguments: argparse.Namespace, world: World) -> None:
    batch = arguments.global_batch or 8 * world.size
    if batch % world.size:
        nearest = -(-batch // world.size) * world.size
        raise SystemExit(
            f"--global-batch {batch} must divide by {world.size} ranks. Try {nearest}."
        )
    share = batch // world.size
    rows = range(world.rank * share, (world.rank + 1) * share)
    corpus = Corpus(arguments.data, arguments.seq, arguments.seed)
    torch.manual_seed(arguments.seed)
    shape = Shape(VOCAB, arguments.seq, arguments.layers, arguments.hidden, arguments.heads)
    model = DistributedDataParallel(GPT(shape).to(world.device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.lr, betas=(0.9, 0.95))
    if world.rank == 0:
        size = sum(parameter.numel() for parameter in model.parameters())
        print(f"GPT of {size:,} parameters on {world.size} ranks, over {world.backend}")

    for step in range(1, arguments.steps + 1):
        began = time.perf_counter()
        loss = model(*(part.to(world.device) for part in corpus.batch(step, rows)))
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        total = loss.detach().clone()
        dist.all_reduce(total)
        world.synchronize()
        seconds = time.perf_counter() - began
        if world.rank == 0:
            print(
                f"step={step} loss={total.item() / world.size:.6f} "
                f"step_time_ms={seconds * 1e3:.3f} tokens_per_s={batch * shape.seq / seconds:.1f}",
                flush=True,
            )


def main() -> None:
    arguments = parse_arguments()
    with join(arguments.device) as world:
        train(arguments, world)


if __name__ == "__main__":
    main()
