"""`muster plan`."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from muster.api.arguments import StrPath, optional_path, refuse_unknown
from muster.api.outcome import Outcome
from muster.config.values import one_of, parsed
from muster.core.counts import parse_count, parse_length
from muster.core.errors import InputError
from muster.core.observer import Observer
from muster.core.text import count
from muster.sizing.cost import Links
from muster.sizing.layout import PRECISIONS, RECOMPUTE
from muster.sizing.megatron import megatron_flags, megatron_notes
from muster.sizing.planner import Option, Plan
from muster.sizing.rates import above_the_peak
from muster.sizing.request import Request

if TYPE_CHECKING:
    from typing_extensions import Unpack

_ASSUMED_GPU = "A100"


class PlanFlags(TypedDict, total=False):
    """The flags of `muster plan`, as keyword arguments."""

    gpus: int | None
    gpu: str | None
    preset: str | None
    config: StrPath | None
    arch: Literal["gpt", "llama"] | None
    seq: int | str | None
    layers: int | None
    hidden: int | None
    heads: int | None
    vocab: int | None
    kv_heads: int | None
    ffn: int | None
    experts: int | None
    active_experts: int | None
    mtp_layers: int | None
    tp: int | None
    pp: int | None
    cp: int | None
    ep: int | None
    virtual_stages: int | None
    global_batch: int | None
    micro_batch: int | None
    gpus_per_node: int | None
    gpu_memory: float | None
    peak_tflops: float | None
    node_gb_s: float | None
    network_gb_s: float | None
    step_time: float | None
    zero: int | None
    offload_optimizer: bool | None
    recompute: Literal["none", "selective", "sequence", "full"] | None
    sequence_parallel: bool | None
    precision: Literal["bf16", "fp16", "fp32"] | None
    attention_flops: Literal["full", "causal"] | None
    tokens: float | str | None
    mfu: float | str | None


@dataclass(frozen=True)
class Budget:
    tokens: float
    mfu: float
    seconds: float | None


@dataclass(frozen=True, repr=False)
class PlanResult(Outcome):
    plan: Plan
    budget: Budget | None
    step_time: float | None  # in seconds

    @property
    def exit_status(self) -> int:
        return 0

    def to_json(self) -> dict[str, Any]:
        plan, model, best = self.plan, self.plan.model, self.plan.best.layout
        remedy = plan.remedy() if plan.best.fits is False else None
        return {
            "parameters": model.parameters,
            "active_parameters": model.active_parameters,
            "flops_per_token": plan.flops_per_token,
            "model": json.loads(json.dumps(asdict(model))) | {"seq": plan.seq},  # no tuples
            "device": asdict(plan.device),
            "layouts": self.rows(),
            "savings": [_row(option) for option in plan.savings()],
            "remedy": remedy and _row(remedy),
            "budget": self.budget and asdict(self.budget),
            "measured": self.step_time and plan.rates(self.step_time),
            "megatron_flags": " ".join(megatron_flags(model, best)).split(),
            "megatron_notes": megatron_notes(model, best),
        }

    def rows(self) -> list[dict[str, Any]]:
        """A row for each valid layout, the best first."""
        return [_row(option) for option in self.plan.options]

    def _brief(self) -> str:
        plan, best = self.plan, self.plan.best
        degrees = " ".join(f"{n}={getattr(best.layout, n)}" for n in ("tp", "pp", "cp", "dp"))
        return (
            f"{plan.model.parameters:,} parameters, {count(len(plan.options), 'layout')}, best "
            f"{degrees} at {best.memory.total:,.1f} GiB{', too large' * (best.fits is False)}"
        )


def plan(*, observer: Observer | None = None, **flags: Unpack[PlanFlags]) -> PlanResult:
    """Count a model's parameters, estimate its memory, and rank the ways to spread it over
    devices. Sizes that are given change those of the preset or the config."""
    refuse_unknown(flags, PlanFlags)
    given = {
        name: parsed(_READERS.get(name, parse_count), value, f"--{name.replace('_', '-')}")
        for name, value in flags.items()
        if value is not None
    }
    gpus = given.pop("gpus", 1)
    tokens, mfu, step_time = (given.pop(name, None) for name in ("tokens", "mfu", "step_time"))
    if mfu and not tokens:
        raise InputError("--mfu times a budget. Add --tokens, as in --tokens 300B.")
    if step_time and "global_batch" not in given:
        raise InputError("--step-time needs the step's --global-batch.")
    if assumed := not given.keys() & {"gpu", "gpu_memory", "peak_tflops"}:
        given["gpu"] = _ASSUMED_GPU
    rates = given.keys() & {"gpus_per_node", "node_gb_s", "network_gb_s"}
    links = Links(**{name: given.pop(name) for name in rates})
    found = Plan(Request(**given), gpus, links)
    if tokens and not found.device.peak_tflops:
        raise InputError("--tokens needs the device's speed. Give --gpu or --peak-tflops.")
    measured = found.rates(step_time) if step_time else {}
    mfu = mfu or measured.get("mfu", 40)
    budget = Budget(tokens, mfu, found.seconds_for(tokens, mfu)) if tokens else None
    note = (observer or Observer()).note
    if assumed:
        note(f"Assuming --gpu {_ASSUMED_GPU}.")
    model = found.model
    if (offered := model.offered_mtp_layers) and "mtp_layers" not in given:
        note(
            f"Not counted: {count(offered, 'layer')} for multi-token prediction, of "
            f"{offered * model.mtp_layer_parameters:,} parameters. See --mtp-layers."
        )
    if model.vision_parameters:
        note(
            f"The image encoder has {model.vision_parameters:,} of the parameters. "
            "FLOPs and activations are those of text."
        )
    # Not an error: a step in 8 bits can pass the peak, and so can a long one under a causal mask.
    if doubt := above_the_peak(measured):
        note(
            f"Warning: {doubt}. Check --step-time (in seconds), --global-batch, --gpus and --gpu. "
            "For 8 bits give --peak-tflops, and for a long sequence --attention-flops causal."
        )
    return PlanResult(found, budget, step_time)


def _row(option: Option) -> dict[str, Any]:
    parts = {f"{name}_gib": size for name, size in asdict(option.memory).items()}
    verdict = {"fits": option.fits, "efficiency": round(option.efficiency, 4)}
    layout = asdict(option.layout) | {"dp": option.layout.dp}
    return layout | {"memory_gib": option.memory.total} | parts | verdict


def _amount(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 1e-6 <= (value := float(text)) <= 1e9:
            return value
    raise ValueError(f'"{text}" is not a number from 0.000001 to 1000000000.')


def _tokens(text: str) -> float:
    found = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\+?\d\d?)?)([kmbgt]?)", text.lower().replace("_", ""))
    powers = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}
    if not found or not 1 <= (number := float(found[1]) * 10.0 ** powers[found[2]]) <= 1e24:
        raise ValueError(f'"{text}" is not a number of tokens. Write 300B, 1.4T or 3e11.')
    return number


def _percentage(text: str) -> float:
    value = _amount(text.removesuffix("%"))
    if value > 100:
        raise ValueError(f"{text} is more than 100%.")
    return value * 100 if value < 1 and not text.endswith("%") else value


# Every other flag is a count.
_READERS: dict[str, Callable[[str], Any]] = {
    "gpu": str,
    "preset": str,
    "config": optional_path,
    "seq": parse_length,
    "tokens": _tokens,
    "mfu": _percentage,
    "arch": one_of("gpt", "llama"),
    "zero": one_of(0, 1, 2, 3),
    "mtp_layers": lambda text: 0 if text == "0" else parse_count(text),
    "recompute": one_of(*RECOMPUTE),
    "sequence_parallel": one_of(True, False),
    "offload_optimizer": one_of(True, False),
    "precision": one_of(*PRECISIONS),
    "attention_flops": one_of("full", "causal"),
    **dict.fromkeys(("gpu_memory", "peak_tflops", "node_gb_s", "network_gb_s"), _amount),
    "step_time": _amount,
}
