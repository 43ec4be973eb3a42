"""What the workloads measure, and the line that reports it."""

from __future__ import annotations

import re
import resource
import sys
from collections.abc import Mapping

import torch

GIB = 1 << 30

# Dense bf16 TFLOP/s of what one rank drives. The first whose words are all in the name counts.
PEAKS = {
    "GB200": 2500,
    "B200": 2250,
    "H200": 989,
    "H100 PCIE": 756,
    "H100 NVL": 835,
    "H100": 989,
    "A100": 312,
    "A800": 312,
    "MI250X": 191.5,
    "MI300X": 1307,
    "GAUDI2": 432,
    "GAUDI3": 1677,
}


def peak_of(name: str) -> float | None:
    words = set(re.findall(r"[A-Z0-9]+", name.upper()))
    return next((peak for known, peak in PEAKS.items() if words >= set(known.split())), None)


def peak_tflops(device: torch.device, dtype: torch.dtype) -> float | None:
    if device.type == "cpu" or dtype != torch.bfloat16:
        return None
    return peak_of(getattr(torch, device.type).get_device_name())


def peak_memory_gib(device: torch.device) -> float:
    """Of tensors on an accelerator. On a CPU it is of the whole process."""
    if device.type != "cpu":
        return float(getattr(torch, device.type).max_memory_allocated() / GIB)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / GIB


def format_line(step: int, steps: int, figures: Mapping[str, float | str]) -> str:
    fields = {"step": step, **figures, "steps": steps}
    return " ".join(f"{name}={_text(name, value)}" for name, value in fields.items())


def _text(name: str, value: float | str) -> str:
    if not isinstance(value, float):
        return str(value)
    if name == "loss":
        return f"{value:.6f}"
    return f"{value:.1f}" if value >= 1e4 else f"{value:.6g}"
