"""What an experiment's `model:` block says about one run."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelFacts:
    parameters: int = 0
    seq: int = 0
    global_batch: int | None = None
    flops_per_token: int = 0  # forward and backward, without recomputation
    peak_tflops: float | None = None  # of one device
    memory_gib: float | None = None  # the estimate for the fullest device
    impossible: str | None = None  # the rule that the layout breaks
    warning: str | None = None  # why the run is unlikely to fit
