"""Throughput and MFU, from the time of a step."""

from __future__ import annotations

import math

from muster.core.model import ModelFacts
from muster.sizing.devices import find_device


def derive(
    model: ModelFacts | None, step_time_ms: float | None, ranks: int, device: str = ""
) -> dict[str, float]:
    """The metrics that follow from a `model:` block. `mfu` is a percentage. `device` is the name
    that the node reports, for a block that names none."""
    if not (model and model.global_batch and step_time_ms and 0 < step_time_ms < math.inf):
        return {}
    samples = model.global_batch / (step_time_ms / 1e3)
    tflops = samples * model.seq * model.flops_per_token / ranks / 1e12
    rates = {"samples_per_s": samples, "tokens_per_s": samples * model.seq}
    rates["tflops_per_gpu"] = tflops
    found = find_device(device)
    if peak := model.peak_tflops or (found and found.peak_tflops):
        rates["mfu"] = 100 * tflops / peak
    return {name: float(f"{value:.6g}") for name, value in rates.items()}
