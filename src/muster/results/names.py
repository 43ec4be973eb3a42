"""What is known about a metric from its name."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable

from muster.core.measures import Reduce
from muster.results.cells import field_name

# The names that are the same whichever program printed them, each with its title on an axis.
COMMON = {
    "step": "step",
    "loss": "loss",
    "step_time_ms": "step time (ms)",
    "tokens_per_s": "throughput (tokens/s)",
    "tokens_per_s_per_gpu": "throughput (tokens/s per GPU)",
    "samples_per_s": "throughput (samples/s)",
    "tflops_per_gpu": "TFLOP/s per GPU",
    "mfu": "MFU (%)",
    "memory_gib": "peak memory (GiB)",
    "collective": "collective",
    "size_bytes": "message size (bytes)",
    "time_us": "time (µs)",
    "algbw_gb_s": "algorithm bandwidth (GB/s)",
    "busbw_gb_s": "bus bandwidth (GB/s)",
    "wrong": "wrong values",
}

# Columns of results.csv that are neither parameters nor metrics.
BOOKKEEPING = ("id", "repeat", "status")

_UNITS = {"ms": "ms", "us": "µs", "gib": "GiB", "gb_s": "GB/s", "mb_s": "MB/s", "per_s": "1/s"}


def _words(choices: str) -> re.Pattern[str]:
    return re.compile(f"(?:^|_)(?:{choices})(?:_|$)")


_SUMMED = _words("wrong|(?:skipped|nan)_iterations")
_PEAK = _words("mem|memory|max|error")
_LATEST = _words("loss|epoch|consumed|learning_rate|lr|perplexity|ppl|acc|accuracy|skip_batches")


@functools.lru_cache(maxsize=4096)
def reduction(name: str) -> Reduce:
    """How a run's many values become its one figure."""
    plain = field_name(name)
    if _SUMMED.search(plain):
        return "sum"
    if plain in ("step", "steps") or _LATEST.search(plain):
        return "last"
    return "max" if _PEAK.search(plain) else "median"


def title(name: str) -> str:
    """For an axis: the name with its unit."""
    group, dot, last = name.removeprefix("metric.").rpartition(".")
    if last in COMMON:
        return f"{group} {COMMON[last]}" if dot else COMMON[last]
    unit = next((unit for end, unit in _UNITS.items() if name.endswith("_" + end)), None)
    return f"{name} ({unit})" if unit else name


def common_first(names: Iterable[str]) -> list[str]:
    order = {name: place for place, name in enumerate(COMMON)}
    return sorted(dict.fromkeys(names), key=lambda name: order.get(name, len(order)))
