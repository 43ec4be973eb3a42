"""One figure for each host, from those of its ranks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from muster.core.manifest import Run
from muster.core.measures import Expect
from muster.results import directions
from muster.results.cells import field_name
from muster.results.parsed_run import ParsedRun


def by_host(run: Run, findings: ParsedRun, expect: Expect | None) -> dict[str, dict[str, float]]:
    """A host has its worst rank's figure, so that its other ranks cannot hide a slow one.
    A figure that only one host printed is kept if one of its ranks misses a limit."""
    printed = Counter(name for ranges in findings.ranges.values() for name in ranges)
    told = {metric.name: metric.better for metric in run.metrics}
    hosts: dict[str, dict[str, float]] = {}
    for host, ranges in findings.ranges.items():
        for name, (first, low, high) in ranges.items():
            least = _limit(expect.minimum, name) if expect else None
            most = _limit(expect.maximum, name) if expect else None
            missed = True
            if least is not None and not low >= least:
                value = low
            elif most is not None and not high <= most:
                value = high
            else:
                way = "higher" if least is not None else "lower" if most is not None else None
                way = way or told.get(name) or directions.by_name(name)
                value, missed = {"higher": low, "lower": high}.get(way or "", first), False
            if printed[name] > 1 or (missed and low != high):
                hosts.setdefault(host, {})[name] = value
    return hosts


def _limit(limits: Mapping[str, float], name: str) -> float | None:
    alike = (x for x in limits if field_name(x.removeprefix("metric.")) == field_name(name))
    return limits.get(next(alike, name))
