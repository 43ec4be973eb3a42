"""Attention and the trainer on the first GPU, each beside its peer in plain PyTorch.

Run it with `make bench-gpu` on an idle GPU of 80 GB. It takes some minutes, mostly to compile.
`--toy` runs the same code at tiny sizes on the CPU, which shows only that it works.

- Attention is forward and backward in bf16, with the tensors laid out by token, as in a model.
  Masks are planned once, outside the time, for both sides. Both must give the same result.
- A rank's share of the ring does all its sums, compiled as in the trainer, and its copies. What
  it sends comes straight back. The figure is the slowest of the first, a middle and the last rank.
- The trainer's peer has fp32 weights, autocast, compiled blocks, clipping and fused AdamW.
  Memory is the peak of tensors from building a model to the end of its second step.
"""

import argparse
import functools
import gc
import sys
from types import SimpleNamespace
from unittest import mock

import torch
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from harness import report, seconds, side_by_side
from muster_workloads.attention import ContextParallel, Mask, choice, parallel
from muster_workloads.figures import tensor_peak_gib
from muster_workloads.first_use import difference
from muster_workloads.trainer.loop import Trainer
from muster_workloads.trainer.settings import parse_arguments
from muster_workloads.world import join
from plain_llama import PlainTrainer

RING = 8
REAL = SimpleNamespace(
    lengths=(4096, 32768, 131072),
    heads=(32, 8),
    head_size=128,
    documents=64,
    window=4096,
    llama="--layers 22 --hidden 2048 --heads 32 --kv-heads 4 --ffn 5632 --vocab 32000 --seq 8192",
    rounds=5,
    turn_seconds=0.1,
)
TOY = SimpleNamespace(
    lengths=(128,),
    heads=(4, 1),
    head_size=16,
    documents=4,
    window=32,
    llama="--layers 1 --hidden 32 --heads 4 --kv-heads 2 --ffn 64 --vocab 256 --seq 32",
    rounds=1,
    turn_seconds=0,
)


class Echo:
    """Stands for the wire."""

    def __init__(self, group, overlap):
        pass

    def shift(self, tensors, to, source):
        sent = [tensor.contiguous() for tensor in tensors]
        return SimpleNamespace(wait=lambda: sent)


class Bench:
    def __init__(self, world, sizes):
        self.world, self.sizes, self.on_gpu = world, sizes, world.device.type == "cuda"

    def compiled(self, function):
        return torch.compile(function, dynamic=False) if self.on_gpu else function

    def times(self, *functions):
        """The seconds of a call of each. Short calls run many in a turn, with one wait."""

        def turn(function, calls):
            for _ in range(calls):
                function()
            self.world.synchronize()

        for function in functions:
            turn(function, 2)
        calls = 1 + int(self.sizes.turn_seconds / seconds(lambda: turn(functions[0], 1)))
        turns = {n: functools.partial(turn, one, calls) for n, one in enumerate(functions)}
        return [taken / calls for taken in side_by_side(turns, self.sizes.rounds, 0).values()]

    def passes(self, attend, seq, key_heads, backward=True):
        """A function that makes one pass, on the same inputs for the same sizes."""
        torch.manual_seed(0)
        heads, size = self.sizes.heads[0], self.sizes.head_size
        *qkv, grad = (
            torch.randn(1, seq, n, size, device=self.world.device).bfloat16().transpose(1, 2)
            for n in (heads, key_heads, key_heads, heads)
        )
        qkv = [tensor.requires_grad_(backward) for tensor in qkv]

        def once():
            out = attend(*qkv)
            return out.detach(), *(torch.autograd.grad(out, qkv, grad) if backward else ())

        return once

    def beside(self, what, mask, peer, most, *shape):
        attend = functools.partial(ContextParallel().attention, mask=mask)
        ours, theirs = self.passes(attend, *shape), self.passes(peer, *shape)
        pairs = zip(("output", "dQ", "dK", "dV"), zip(ours(), theirs(), strict=True), strict=False)
        if fault := difference(dict(pairs), torch.bfloat16):
            sys.exit(f"{what}: the results differ: {fault}.")
        ratio(what, *self.times(ours, theirs), most)

    def attention(self, seq, key_heads):
        sizes, grouped = self.sizes, key_heads != self.sizes.heads[0]
        case = f"{seq:,} tokens, {key_heads} key heads"
        own = functools.partial(
            functional.scaled_dot_product_attention, is_causal=True, enable_gqa=grouped
        )
        self.beside(f"Causal, {case}: time over torch's own", Mask(), own, 1.05, seq, key_heads)

        cuts = torch.randperm(seq - 1, generator=torch.Generator().manual_seed(0)) + 1
        ids = torch.bucketize(torch.arange(seq), cuts[: sizes.documents - 1].sort()[0], right=True)
        there = ids.to(self.world.device)
        masks = {
            f"{sizes.documents} documents": (
                Mask(documents=ids),
                lambda row, head, q, k: (q >= k) & (there[q] == there[k]),
            ),
            f"A window of {sizes.window:,}": (
                Mask(window=sizes.window),
                lambda row, head, q, k: (q >= k) & (q - k < sizes.window),
            ),
        }
        for name, (mask, rule) in masks.items():
            torch.compiler.reset()  # after eight shapes it would stop compiling
            blocks = self.compiled(create_block_mask)(rule, None, None, seq, seq, there.device)
            flex = functools.partial(
                self.compiled(flex_attention), block_mask=blocks, enable_gqa=grouped
            )
            what = f"{name}, {case}: time over FlexAttention's"
            # FlexAttention has no backward pass on CPUs.
            self.beside(what, mask, flex, 1.1, seq, key_heads, self.on_gpu)

        with mock.patch.object(parallel, "Wire", Echo):
            groups = (SimpleNamespace(rank=lambda r=r: r, size=lambda: RING) for r in (0, 4, 7))
            ranks = [ContextParallel(group, compiled=self.on_gpu).attention for group in groups]
        shares = [self.passes(attend, seq // RING, key_heads) for attend in ranks]
        whole, *taken = self.times(self.passes(own, seq, key_heads), *shares)
        what = f"One rank of {RING}, {case}: time over an eighth of torch's own"
        ratio(what, max(taken), whole / RING, 1.1)

    def trainer(self):
        flags = f"--arch llama {self.sizes.llama} --global-batch 1 --dtype bf16 --lr 1e-4"
        given = parse_arguments(flags.split())

        def ours():
            return functools.partial(Trainer(given, self.world)._step, 1, None)

        def theirs():
            return PlainTrainer(given, self.world.device, self.compiled).step

        def peak(make):
            def two_steps():
                step = make()
                step()
                step()

            gc.collect()
            return tensor_peak_gib(two_steps, self.world.device)

        torch.compiler.reset()
        what = f"A Llama of {given.layers} layers at {given.seq:,} tokens"
        ratio(f"{what}: a step's time over plain PyTorch's", *self.times(ours(), theirs()), 1)
        small, large = peak(ours), peak(theirs)
        detail = f"{small:.3g} GiB against {large:.3g} GiB"
        report(f"{what}: memory over plain PyTorch's", small / large, at_most=1, detail=detail)


def ratio(what, ours, theirs, most):
    detail = f"{ours * 1e3:,.2f} ms against {theirs * 1e3:,.2f} ms"
    report(what, ours / theirs, at_most=most, detail=detail)


def main():
    parser = argparse.ArgumentParser(description="Attention and the trainer on a GPU.")
    parser.add_argument("--toy", action="store_true", help="tiny sizes on the CPU, as a test")
    parser.add_argument("--only", choices=("attention", "trainer"))
    given = parser.parse_args()
    if not given.toy and not torch.cuda.is_available():
        reason = f"this PyTorch ({torch.__version__}) finds no GPU, so nothing was measured"
        parser.exit(2, f"error: {reason}. It needs a GPU, and a CUDA or ROCm build of torch.\n")
    with join("cpu" if given.toy else "cuda") as world:
        bench = Bench(world, sizes := TOY if given.toy else REAL)
        chosen = choice.choose(torch.empty(sizes.head_size, device=world.device).bfloat16())
        where = (
            "Toy sizes, whose figures mean nothing" if given.toy else torch.cuda.get_device_name()
        )
        names = f"{chosen.repeated.name}, and for masks {(chosen.packed or chosen.varied).name}"
        print(f"{where}; torch {torch.__version__}; {names}", flush=True)
        if given.only != "trainer":
            for seq in sizes.lengths:
                for key_heads in sizes.heads:
                    bench.attention(seq, key_heads)
        if given.only != "attention":
            bench.trainer()


if __name__ == "__main__":
    main()
