"""What is known about the common metric names."""

from __future__ import annotations

from muster.core.measures import Better, Reduce

# How a run's many values become its one figure. Any other field gives its median after warm-up.
REDUCE: dict[str, Reduce] = {"step": "last", "loss": "last", "memory_gib": "max", "wrong": "sum"}

BETTER: dict[str, Better] = {
    **dict.fromkeys(("loss", "step_time_ms", "memory_gib", "time_us", "wrong"), "lower"),
    **dict.fromkeys(("tokens_per_s", "samples_per_s", "tflops_per_gpu", "mfu"), "higher"),
    **dict.fromkeys(("algbw_gb_s", "busbw_gb_s"), "higher"),
}

# Columns of results.csv that are neither parameters nor metrics.
BOOKKEEPING = ("id", "repeat", "status")
