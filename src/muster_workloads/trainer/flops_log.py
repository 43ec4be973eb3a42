"""flops.log: one step's profile, with the labels and units of DeepSpeed's, so that the scripts
which read that one read ours."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from pathlib import Path


def write_flops_log(
    path: Path,
    arguments: argparse.Namespace,
    step: int,
    parameters: tuple[int, int],
    flops: float,
    laps: Mapping[str, float],
) -> None:
    """`parameters` are this rank's and the model's, `flops` one rank's for the whole step, and
    `laps` the seconds of its parts. A pipeline's forward and backward passes are not told apart."""
    model_ranks, seconds = arguments.tp * arguments.pp * arguments.cp, sum(laps.values())
    rows: dict[str, object] = {
        "world size": model_ranks * arguments.dp,
        "data parallel size": arguments.dp,
        "model parallel size": model_ranks,
        "batch size per GPU": arguments.global_batch // arguments.dp,
        "params per GPU": _scaled(parameters[0]),
        "params of model": _scaled(parameters[1]),
        "fwd flops per GPU": _scaled(flops / 3),
    }
    for name, label, share in (("forward", "fwd", 1 / 3), ("backward", "bwd", 2 / 3)):
        if name in laps:
            rows[f"{label} latency"] = f"{laps[name] * 1e3:.3f} ms"
            rows[f"{label} FLOPS per GPU"] = _scaled(share * flops / laps[name], "FLOPS")
    rows |= {
        "fwd+bwd FLOPS per GPU": _scaled(flops / (seconds - laps["step"] - laps["data"]), "FLOPS"),
        "step latency": f"{laps['step'] * 1e3:.3f} ms",
        "iter latency": f"{seconds * 1e3:.3f} ms",
        "FLOPS per GPU": _scaled(flops / seconds, "FLOPS"),
        "samples/second": f"{arguments.global_batch / seconds:.3f}",
    }
    title = " In the format of the DeepSpeed Flops Profiler "
    lines = [title.center(60, "-"), f"Profile Summary at step {step}:", ""]
    lines += [f"{label + ':':<36}{value}" for label, value in rows.items()]
    path.write_text("\n".join([*lines, "-" * 60, ""]))


def _scaled(value: float, unit: str = "") -> str:
    power = max((power for power in range(5) if value >= 1000**power), default=0)
    return f"{value / 1000**power:.3f} {' KMGT'[power].strip()}{unit}".rstrip()
