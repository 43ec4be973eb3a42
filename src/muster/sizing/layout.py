"""How a model is spread over devices, and the rules that a layout must keep."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from muster.sizing.model import Model

PRECISIONS = ("bf16", "fp16", "fp32")
RECOMPUTE = ("none", "selective", "sequence", "full")


@dataclass(frozen=True)
class Layout:
    gpus: int
    seq: int
    global_batch: int
    micro_batch: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    virtual_stages: int = 1
    sequence_parallel: bool = False
    zero: int = 1
    offload_optimizer: bool = False
    recompute: str = "selective"
    precision: str = "bf16"

    @property
    def dp(self) -> int:
        return self.gpus // (self.tp * self.pp * self.cp)

    @property
    def micro_batches(self) -> int:
        return self.global_batch // (self.micro_batch * self.dp)

    def chunk(self, model: Model) -> int:
        """How many layers in a row a device holds. The last stage may have fewer."""
        return -(-model.layers // (self.pp * self.virtual_stages))


def pipelines(model: Model) -> list[int]:
    """The numbers of stages that a model allows. Where dense and expert layers are mixed, stages
    differ anyway, so the last one may be shorter: DeepSeek-V3 has 61 layers."""
    layers = model.layers
    if not model.dense_layers:
        return divisors(layers)
    return [pp for pp in range(1, layers + 1) if (pp - 1) * -(-layers // pp) < layers]


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def nearest(value: int, allowed: list[int]) -> str:
    """The neighbours of `value` in `allowed`, as in `4 or 8`."""
    below, above = [n for n in allowed if n < value], [n for n in allowed if n > value]
    return " or ".join(map(str, below[-1:] + above[:1]))


def multiples_near(value: int, unit: int) -> str:
    below = value // unit * unit
    return f"{below} or {below + unit}" if below else str(unit)


def broken_rule(model: Model, layout: Layout) -> str | None:
    """The first of Megatron's rules that `layout` breaks, with the nearest values that keep it."""
    return next(_broken_rules(model, layout), None)


def _broken_rules(model: Model, layout: Layout) -> Iterator[str]:
    gpus, seq, tp, pp, cp, ep = layout.gpus, layout.seq, layout.tp, layout.pp, layout.cp, layout.ep
    virtual = layout.virtual_stages
    split = {"heads": model.heads, "ffn": model.ffn, "the dense layers' ffn": model.dense_ffn}

    def tp_works(tp: int) -> bool:
        return not (any(size % tp for size in split.values()) or _apart(model.kv_heads, tp))

    def other(name: str, value: int, size: int, works: Callable[[int], bool] = bool) -> str:
        return f"Try {name} {nearest(value, list(filter(works, divisors(size))))}."

    for name, size in split.items():
        if size % tp:
            yield f"{name} ({size}) must divide by tp ({tp}). {other('tp', tp, size, tp_works)}"
    if _apart(model.kv_heads, tp):
        rule = f"kv_heads ({model.kv_heads}) must divide by tp ({tp}), or tp by kv_heads."
        yield f"{rule} {other('tp', tp, model.heads, tp_works)}"
    if model.layers % pp:
        allowed = divisors(model.layers) if virtual > 1 else pipelines(model)
        if pp not in allowed:
            rule = f"layers ({model.layers}) must divide by pp ({pp})"
            rule += ", or leave some for the last stage" * (
                virtual == 1 and bool(model.dense_layers)
            )
            yield f"{rule}. Try pp {nearest(pp, allowed)}."
    if virtual > 1 and pp == 1:
        yield f"virtual_stages ({virtual}) needs a pipeline. Try pp 2 or more, or virtual_stages 1."
    if (stage := model.layers // pp) % virtual:
        rule = f"the layers of a stage ({stage}) must divide by virtual_stages ({virtual})."
        yield f"{rule} {other('virtual_stages', virtual, stage)}"
    if cp > 1 and seq % (2 * cp):
        rule = f"seq ({seq}) must divide by 2 x cp ({2 * cp})."
        yield f"{rule} Try seq {multiples_near(seq, 2 * cp)}."
    if layout.sequence_parallel and seq % (tp * cp):
        rule = f"with sequence parallelism, seq ({seq}) must divide by tp x cp ({tp * cp})."
        yield f"{rule} Try seq {multiples_near(seq, math.lcm(tp * cp, 2 * cp if cp > 1 else 1))}."
    if gpus % (replica := tp * pp * cp):
        rule = f"the ranks ({gpus}) must divide by tp x pp x cp ({tp} x {pp} x {cp} = {replica})."
        yield f"{rule} Try {multiples_near(gpus, replica)} ranks."
    if ep > 1 and not model.experts:
        yield f"ep ({ep}) needs a mixture of experts. Try ep 1."
    if model.experts % ep:
        rule = f"experts ({model.experts}) must divide by ep ({ep})."
        yield f"{rule} {other('ep', ep, model.experts)}"
    if gpus % (group := tp * ep * pp):
        rule = f"the ranks ({gpus}) must divide by tp x ep x pp ({tp} x {ep} x {pp} = {group})."
        yield f"{rule} Try {multiples_near(gpus, group)} ranks."
    batch, unit = layout.global_batch, layout.micro_batch * layout.dp
    if batch % unit:
        rule = f"global_batch ({batch}) must divide by micro_batch x dp"
        rule += f" ({layout.micro_batch} x {layout.dp} = {unit})."
        yield f"{rule} Try global_batch {multiples_near(batch, unit)}."
    if virtual > 1 and layout.micro_batches % pp:
        rule = f"with virtual stages, the micro-batches of a step ({layout.micro_batches})"
        rule += f" must divide by pp ({pp})."
        yield f"{rule} Try global_batch {multiples_near(batch, unit * pp)}."


def _apart(one: int, other: int) -> bool:
    return bool(one % other and other % one)
