"""What test harnesses read: JUnit XML, and a file of `name=value` lines."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from muster.core.manifest import Manifest, param_text
from muster.core.record import RunRecord
from muster.results.junit import Case, write_junit
from muster.results.outputs import write_output
from muster.results.verdict import Check, acceptable

_AWKWARD = re.compile(r"[^\w.+-]+")


def check_cases(checks: Sequence[Check], group: str) -> list[Case]:
    return [
        Case(
            f"{check.row} {check.metric}".strip(),
            group,
            "passed" if check.passed else "failure",
            check.message,
            warnings=check.warnings,
        )
        for check in checks
    ]


def write_verdicts(
    path: Path, manifest: Manifest, records: Sequence[RunRecord], checks: Sequence[Check]
) -> None:
    """A case for each run (did it work?) and one for each check (was it as expected?)."""
    runs = [_run_case(manifest, record) for record in records]
    write_junit(path, manifest.name, runs + check_cases(checks, f"{manifest.name}.expect"))


def _run_case(manifest: Manifest, record: RunRecord) -> Case:
    name, group = record.run.label, f"{manifest.name}.runs"
    seconds = sum(attempt.seconds for attempt in record.attempts)
    if record.status == "ok":
        return Case(name, group, seconds=seconds, warnings=record.warnings)
    failure = record.failure
    return Case(
        name,
        group,
        "skipped" if acceptable(manifest, record) else "failure",
        f"{failure.cause}: {failure.message}" if failure else f"the run is {record.status}",
        "\n".join([failure.advice, *failure.lines]) if failure else "",
        seconds,
        record.warnings,
    )


def write_metrics(path: Path, records: Sequence[RunRecord]) -> None:
    """The mean over the repeats that ended well. In a sweep, a name starts with its point."""
    values: dict[str, list[float]] = {}
    alone = len({str([r.params[name] for name in r.run.swept]) for r in records}) == 1
    points: dict[tuple[str, ...], str] = {}
    for record in records:
        words = tuple(f"{name}_{param_text(record.params[name])}" for name in record.run.swept)
        if words not in points:
            point = "" if alone else "".join(_AWKWARD.sub("_", word) + "." for word in words)
            points[words] = f"{point}{record.id}." if point in points.values() else point
        if record.status == "ok":
            for name, value in record.metrics.items():
                values.setdefault(points[words] + _AWKWARD.sub("_", name), []).append(value)
    lines = (f"{name}={sum(each) / len(each):.12g}\n" for name, each in values.items())
    write_output(path, "".join(lines))
