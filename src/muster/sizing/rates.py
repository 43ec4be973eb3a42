"""Throughput and MFU, from the time of a step."""

from __future__ import annotations

import math
from collections.abc import Mapping

from muster.core.model import ModelFacts


def derive(model: ModelFacts | None, step_time_ms: float | None, ranks: int) -> dict[str, float]:
    """The metrics that follow from a `model:` block. `mfu` is a percentage."""
    if not (model and model.global_batch and step_time_ms and 0 < step_time_ms < math.inf):
        return {}
    samples = model.global_batch / (step_time_ms / 1e3)
    tflops = samples * model.seq * model.flops_per_token / ranks / 1e12
    rates = {"samples_per_s": samples, "tokens_per_s": samples * model.seq}
    rates["tflops_per_gpu"] = tflops
    if model.peak_tflops:
        rates["mfu"] = 100 * tflops / model.peak_tflops
    return {name: float(f"{value:.6g}") for name, value in rates.items()}


def above_the_peak(figures: Mapping[str, float]) -> str | None:
    """What to say of an MFU or an HFU that no device reaches in 16 bits."""
    name = next((name for name in ("mfu", "hfu") if figures.get(name, 0) > 100), None)
    return name and f"an {name.upper()} of {figures[name]:,.1f}% is above the device's 16-bit peak"
