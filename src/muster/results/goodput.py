"""Where a run's time went, and how much of it into steps that were kept."""

from __future__ import annotations

import math
import random
import statistics
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, filterfalse, pairwise

from muster.core.record import Attempt
from muster.results.sheet import Sheet

PARTS = {
    "kept": "steps that were kept",
    "redone": "steps that were done again",
    "start": "starting, up to the first step",
    "between": "between steps: saving, evaluating, pauses",
    "end": "after the last step: failing or ending",
    "waiting": "waiting for hosts to try again",
}
_SAMPLE = 100_000


@dataclass(frozen=True)
class Work:
    """The steps that stand in the end, as the logs have them."""

    first: float
    last: float
    stride: float  # from one printed step to the next
    seconds: float | None  # None unless the logs give step times


def kept_work(sheet: Sheet) -> Work | None:
    # Arrays, since a log may have millions of steps.
    steps, times = array("d"), array("d")  # a time is NaN where none is given
    for batch in sheet.batches():
        column = batch.get("step_time_ms")
        for at, step in enumerate(batch.get("step", ())):
            if not (isinstance(step, float) and math.isfinite(step)):
                continue
            ms = column[at] if column else None
            taken = ms / 1000 if isinstance(ms, float) and 0 <= ms < math.inf else math.nan
            if steps and step == steps[-1]:  # a step may have a second line
                times[-1] = taken if math.isnan(times[-1]) else times[-1]
            else:
                steps.append(step)
                times.append(taken)
    if not steps:
        return None
    stride = statistics.median_low(_sample(b - a for a, b in pairwise(steps) if b > a) or [1.0])
    seconds = None
    if known := _sample(filterfalse(math.isnan, times)):
        usual = statistics.median(known)
        later = (b - a if b > a else stride for a, b in pairwise(steps))
        counts = zip(chain([_first_count(steps[0], stride)], later), times, strict=True)
        seconds = sum(n * (usual if math.isnan(t) else t) for n, t in counts)
    return Work(steps[0], steps[-1], stride, seconds)


def _sample(values: Iterable[float]) -> Sequence[float]:
    """All of them, or enough for a median."""
    every = array("d", values)
    return every if len(every) <= _SAMPLE else random.Random(0).sample(every, _SAMPLE)


def time_spent(
    attempts: Sequence[Attempt], work: Work | None, ranges: Mapping[str, Sequence[float]]
) -> dict[str, float]:
    """Seconds for each of PARTS; empty where they cannot be known. `ranges` has the first and the
    last step of each attempt of a run that had several."""
    # The seconds of an attempt whose controller was killed are not known.
    total = sum(attempt.seconds + attempt.waited for attempt in attempts)
    if not work or any(not a.seconds and str(a.number) in ranges for a in attempts) or not total:
        return {}
    spans = [ranges.get(str(attempt.number)) for attempt in attempts]
    if len(attempts) == 1:
        spans = [(work.first, work.last)]
    parts = dict.fromkeys(PARTS, 0.0)
    paces = list(map(seconds_a_step, attempts))
    usual = next(filter(None, reversed(paces)), None)
    if usual is None and work.seconds is not None:
        usual = work.seconds / max(1, work.last - work.first + work.stride)
    if usual is None:
        return {}
    for place, (attempt, span) in enumerate(zip(attempts, spans, strict=True)):
        parts["waiting"] += attempt.waited
        if not span:
            parts["start"] += attempt.seconds
            continue
        step, before = paces[place] or usual, span[0] - _first_count(span[0], work.stride)
        resumed = min((later[0] for later in spans[place + 1 :] if later), default=math.inf)
        kept_to = max(before, min(span[1], resumed - work.stride))
        parts["kept"] += (kept_to - before) * step
        parts["redone"] += (span[1] - kept_to) * step
        if pace := attempt.pace:
            parts["start"] += max(0, pace.first_at - (pace.first - before) * step)
            parts["end"] += max(0, attempt.seconds - pace.last_at)
    if work.seconds is not None:
        parts["kept"] = work.seconds
    if parts["kept"] > total:
        return {}  # the log's times are not those of whole steps, or it was not made by this run
    # Lines come a little late, and a first step is often slow, so the estimates may overlap.
    parts["between"] = total - sum(parts.values())
    for name in ("start", "end", "redone", "waiting"):
        overlap = min(parts[name], max(0, -parts["between"]))
        parts[name] -= overlap
        parts["between"] += overlap
    return {name: round(max(0.0, seconds), 3) for name, seconds in parts.items()}


def _first_count(step: float, stride: float) -> float:
    """How many steps the first line stands for."""
    return max(1.0, min(stride, step))


def seconds_a_step(attempt: Attempt) -> float | None:
    pace = attempt.pace
    if not pace or pace.last <= pace.first or pace.last_at <= pace.first_at:
        return None
    return (pace.last_at - pace.first_at) / (pace.last - pace.first)
