"""What `muster plan`'s flags and an experiment's `model:` block ask about."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from muster.core.errors import InputError, suggest
from muster.core.model import ModelFacts
from muster.sizing.huggingface import read_config
from muster.sizing.layout import Layout, broken_rule, divisors, multiples_near, nearest
from muster.sizing.memory import fits, memory
from muster.sizing.model import Model, make_model
from muster.sizing.presets import preset
from muster_workloads.devices import DEVICES, Device, find_device

_NEEDED = ("layers", "hidden", "heads", "vocab", "seq")
_SIZES = ("arch", *_NEEDED, "kv_heads", "ffn", "experts", "active_experts", "mtp_layers")


class Impossible(InputError):
    """The sizes break a rule."""


@dataclass(frozen=True)
class Request:
    """Sizes that are given change those of the preset or the config."""

    preset: str | None = None
    config: Path | None = None
    arch: str | None = None
    layers: int | None = None
    hidden: int | None = None
    heads: int | None = None
    kv_heads: int | None = None
    ffn: int | None = None
    vocab: int | None = None
    seq: int | None = None
    experts: int | None = None
    active_experts: int | None = None
    mtp_layers: int | None = None
    tp: int | None = None
    pp: int | None = None
    cp: int | None = None
    ep: int | None = None
    virtual_stages: int = 1
    sequence_parallel: bool | None = None  # by default, wherever it is possible
    global_batch: int | None = None
    micro_batch: int = 1
    zero: int = 1
    offload_optimizer: bool = False
    recompute: str = "selective"
    precision: str | None = None
    attention_flops: str = "full"
    gpu: str | None = None
    gpu_memory: float | None = None
    peak_tflops: float | None = None

    def model(self) -> tuple[Model, int]:
        """The model, and the length of its sequences."""
        if self.preset and self.config:
            raise InputError("a preset and a config are both given. Keep one.")
        given = {name: getattr(self, name) for name in _SIZES if getattr(self, name)}
        sizes: dict[str, Any] = {"arch": "gpt"}
        sizes |= preset(self.preset, given) if self.preset else {}
        sizes |= read_config(self.config, given) if self.config else {}
        sizes |= given
        if missing := [name for name in _NEEDED if name not in sizes]:
            raise InputError(
                f"the model needs {', '.join(missing)}. Give the sizes, a preset or a config."
            )
        seq = sizes.pop("seq")
        if sizes["arch"] == "gpt" and sizes.get("positions") != 0:
            sizes["positions"] = max(seq, sizes.get("positions", 0))
        if sizes.get("experts"):
            sizes.setdefault("active_experts", min(2, sizes["experts"]))
        _check_sizes(sizes)
        return make_model(**sizes), seq

    def device(self) -> Device:
        device = find_device(self.gpu or "") or Device(self.gpu or "the device")
        if self.gpu and not (device.memory_gib or self.gpu_memory or self.peak_tflops):
            names = {known.name.lower(): known.name for known in DEVICES}
            raise InputError(
                f'the gpu "{self.gpu}" is not known. {suggest(self.gpu, names)} '
                "For any other device, give its memory and its peak TFLOP/s."
            )
        return dataclasses.replace(
            device,
            peak_tflops=self.peak_tflops or device.peak_tflops,
            memory_gib=self.gpu_memory or device.memory_gib,
        )

    def layout(self, gpus: int, seq: int, device: Device, **degrees: int) -> Layout:
        """`degrees` are tp, pp, cp and ep, where the request leaves them open."""
        tp, pp, cp, ep = (getattr(self, n) or degrees.get(n, 1) for n in ("tp", "pp", "cp", "ep"))
        possible = seq % (tp * cp) == 0
        wanted = possible if self.sequence_parallel is None else self.sequence_parallel
        return Layout(
            gpus=gpus,
            seq=seq,
            global_batch=self.global_batch or gpus * self.micro_batch,  # suits every layout
            micro_batch=self.micro_batch,
            tp=tp,
            pp=pp,
            cp=cp,
            ep=ep,
            virtual_stages=self.virtual_stages,
            sequence_parallel=wanted and tp > 1,
            zero=self.zero,
            offload_optimizer=self.offload_optimizer,
            recompute=self.recompute,
            precision=self.precision or ("bf16" if device.bf16 else "fp16"),
        )

    def facts(self, gpus: int) -> ModelFacts:
        """What becomes of a run of this model on `gpus` ranks."""
        device = self.device()
        try:
            model, seq = self.model()
        except Impossible as error:
            return ModelFacts(impossible=str(error))
        layout = self.layout(gpus, seq, device)
        facts = ModelFacts(
            parameters=model.parameters,
            seq=seq,
            global_batch=self.global_batch,
            flops_per_token=model.flops_per_token(seq, self.attention_flops == "causal"),
            peak_tflops=device.peak_tflops,
            impossible=broken_rule(model, layout) or lacks_precision(device, layout),
        )
        if facts.impossible:
            return facts
        need, warning = memory(model, layout), None
        if fits(need, device) is False:
            warning = (
                f"the model is unlikely to fit: it needs about {need.total:,.1f} GiB on a device, "
                f"and {device.name} has {device.memory_gib:g}. "
                "`muster plan` lists layouts that fit."
            )
        return dataclasses.replace(facts, memory_gib=round(need.total, 3), warning=warning)


def lacks_precision(device: Device, layout: Layout) -> str | None:
    lacks = layout.precision == "bf16" and not device.bf16
    return f"{device.name} has no bf16. Try precision fp16." if lacks else None


def check_groups(heads: int, kv_heads: int) -> None:
    if heads % kv_heads:
        raise Impossible(
            f"heads ({heads}) must divide by kv_heads ({kv_heads}). "
            f"Try kv_heads {nearest(kv_heads, divisors(heads))}."
        )


def _check_sizes(sizes: dict[str, Any]) -> None:
    hidden, heads, kv_heads = sizes["hidden"], sizes["heads"], sizes.get("kv_heads", 1)
    if "head_size" not in sizes and hidden % heads:
        raise Impossible(
            f"hidden ({hidden}) must divide by heads ({heads}). Try hidden "
            f"{multiples_near(hidden, heads)}, or heads {nearest(heads, divisors(hidden))}."
        )
    if "latent" in sizes and sizes.get("kv_heads", heads) != heads:
        raise Impossible("latent attention has keys for every head. Leave kv_heads out.")
    check_groups(heads, kv_heads)
    if (active := sizes.get("active_experts", 0)) > (experts := sizes.get("experts", 0)):
        raise Impossible(f"active_experts ({active}) must be at most experts ({experts}).")
