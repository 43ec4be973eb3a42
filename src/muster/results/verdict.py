"""Whether an experiment's figures are the expected ones."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from muster.core.errors import InputError
from muster.core.manifest import Manifest, Run, param_text
from muster.core.measures import Expect, Table
from muster.core.record import RunRecord
from muster.core.text import count
from muster.results import names as known
from muster.results.csvfile import to_number
from muster.results.names import BOOKKEEPING

_NO_FIGURE = ("", "-", "n/a", "na", "none", "oom")


@dataclass(frozen=True)
class Check:
    """One figure of one row, held against what was expected."""

    row: str
    metric: str
    passed: bool
    message: str
    value: float | None = None
    expected: float | None = None

    def __str__(self) -> str:
        return f"{self.row}: {self.message}"


def exit_status(manifest: Manifest, records: Sequence[RunRecord], checks: Sequence[Check]) -> int:
    nothing_ran = bool(records) and all(record.status == "skipped" for record in records)
    if nothing_ran or not all(acceptable(manifest, record) for record in records):
        return 1
    return 0 if all(check.passed for check in checks) else 3


def summary(records: Sequence[RunRecord], checks: Sequence[Check]) -> str:
    """The verdict in one line."""
    tally = Counter(record.status for record in records)
    text = f"{count(len(records), 'run')}: " + ", ".join(f"{n:,} {s}" for s, n in tally.items())
    if not checks:
        return text + "."
    if missed := sum(not check.passed for check in checks):
        return f"{text}. {missed:,} of {count(len(checks), 'check')} missed what was expected."
    return f"{text}. {count(len(checks), 'check')} met what was expected."


def acceptable(manifest: Manifest, record: RunRecord) -> bool:
    allowed = record.failure is not None and record.failure.cause in manifest.allow_failure
    return allowed or record.status in ("ok", "skipped")


def check_reference(table: Table, key: Sequence[str]) -> tuple[str, ...]:
    """Refuse, before anything runs, a reference that could not be compared. Returns `key`."""
    figures = _figure_columns(table, key)
    if not figures:
        raise InputError("there is no column of figures to compare. Add one.", table.source)
    seen: dict[tuple[float | str, ...], int] = {}
    for row, line in zip(_rows(table), table.lines, strict=True):
        for column in figures:
            if to_number(row[column]) is None and row[column].lower() not in _NO_FIGURE:
                message = f'"{row[column]}" under {column} is not a number. Correct or empty it.'
                raise InputError(message, f"{table.source}:{line}")
        identity = tuple(_canonical(row[name]) for name in (*key, "repeat") if name in row)
        if seen.setdefault(identity, line) != line:
            raise InputError(
                f"this row and line {seen[identity]} are for the same runs ({_label(row, key)}). "
                "Remove one, or name the columns that tell rows apart as the parameters are named.",
                f"{table.source}:{line}",
            )
    return tuple(key)


def judge(manifest: Manifest, records: Sequence[RunRecord]) -> list[Check]:
    """Every check that `expect` asks for. What is missing, or not a number, fails."""
    expect = manifest.expect
    if expect is None:
        return []
    points: dict[str, list[RunRecord]] = {}  # the repeats of each point of the sweep
    for record in records:
        words = [f"{name}={param_text(record.params[name])}" for name in record.run.swept]
        points.setdefault(" ".join(words) or manifest.name, []).append(record)
    # A run that was impossible, or failed in an allowed way, needs no figures.
    excused = {
        label
        for label, repeats in points.items()
        if all(r.status != "ok" and acceptable(manifest, r) for r in repeats)
    }
    checks = (
        _against_reference(expect, expect.reference, points, excused) if expect.reference else []
    )
    for label, repeats in points.items():
        for bounds, side in ((expect.minimum, "minimum"), (expect.maximum, "maximum")):
            if label not in excused:
                checks += [_bound(label, repeats, name, side, at) for name, at in bounds.items()]
    return checks


def _against_reference(
    expect: Expect, table: Table, points: dict[str, list[RunRecord]], excused: set[str]
) -> list[Check]:
    wanted: dict[tuple[float | str, ...], list[dict[str, str]]] = {}
    for row in _rows(table):
        wanted.setdefault(tuple(_canonical(row[name]) for name in expect.key), []).append(row)
    figures = _figure_columns(table, expect.key)
    checks, matched = [], set()
    for label, repeats in points.items():
        key = tuple(_canonical(_key_cell(repeats[0].run, name)) for name in expect.key)
        matched.add(key)
        found = []
        for column in figures:
            numbers = [to_number(row[column]) for row in wanted.get(key, [])]
            if given := [number for number in numbers if number is not None]:
                found.append(_compare(expect, label, repeats, column, _mean(given)))
        if not found and label not in excused:
            lacking = "figure" if key in wanted else "row"
            found = [Check(label, "", False, f"the reference has no {lacking} for this run")]
        checks += found
    for key, rows in wanted.items():
        if key not in matched:
            message = "the reference has this row, but no run matches it"
            checks.append(Check(_label(rows[0], expect.key), "", False, message))
    return checks


def _compare(
    expect: Expect, label: str, repeats: list[RunRecord], column: str, expected: float
) -> Check:
    name, value, problem = _figure(repeats, column)
    if value is None or problem:
        return Check(label, name, False, f"{problem}; expected {expected:.6g}", value, expected)
    if not math.isfinite(expected):
        return Check(label, name, False, f"the reference's {name} is {expected}", value, expected)
    by_metric = {metric.lower(): given for metric, given in expect.tolerances.items()}
    tolerance = by_metric.get(column.lower(), expect.tolerance)
    allowed = tolerance.amount * (abs(expected) if tolerance.relative else 1)
    # The slack is for binary rounding alone, so that exactly 5% off is within 5%.
    passed = abs(value - expected) <= allowed * (1 + 1e-9) + abs(expected) * 1e-12
    relative = tolerance.relative and expected != 0
    off = f"{(value - expected) / abs(expected):+.2%}" if relative else f"{value - expected:+.6g}"
    message = f"{name} is {value:.6g}, {off} from the reference's {expected:.6g}"
    if expect.direction == "better" and not passed:
        own = next((m.better for m in repeats[0].run.metrics if m.name == name), None)
        better = own or known.better(name)
        passed = better == ("higher" if value > expected else "lower")
        if better is None:
            message += "; give the metric a `better` to say which way is better"
    return Check(label, name, passed, f"{message} (tolerance {tolerance})", value, expected)


def _bound(label: str, repeats: list[RunRecord], column: str, side: str, limit: float) -> Check:
    name, value, problem = _figure(repeats, column)
    if value is None or problem:
        return Check(label, name, False, f"{problem}; the {side} is {limit:.6g}", value, limit)
    passed = value >= limit if side == "minimum" else value <= limit
    return Check(
        label, name, passed, f"{name} is {value:.6g}; the {side} is {limit:.6g}", value, limit
    )


def _figure(repeats: list[RunRecord], column: str) -> tuple[str, float | None, str]:
    """The metric's own name, its mean over the repeats that ended well, and what is wrong."""
    name = column.removeprefix("metric.")
    good = [record for record in repeats if record.status == "ok"]
    if not good:
        return name, None, f"there is no {name}, as the run did not end well"
    names = good[0].metrics
    name = name if name in names else next((n for n in names if n.lower() == name.lower()), name)
    if any(name not in record.metrics for record in good):
        return name, None, f"the run gave no {name}"
    value = _mean([record.metrics[name] for record in good])
    return name, value, "" if math.isfinite(value) else f"{name} is {value}".replace("nan", "NaN")


def _mean(values: list[float]) -> float:
    return fmean(values) if all(map(math.isfinite, values)) else sum(values)


def _rows(table: Table) -> list[dict[str, str]]:
    return [dict(zip(table.columns, row, strict=True)) for row in table.rows]


def _figure_columns(table: Table, key: Sequence[str]) -> list[str]:
    """The columns with a number in them. One of text alone is a remark."""
    return [
        column
        for index, column in enumerate(table.columns)
        if column not in (*key, *BOOKKEEPING)
        and any(to_number(row[index]) is not None for row in table.rows)
    ]


def _key_cell(run: Run, name: str) -> str:
    if name in run.params:
        return "" if run.params[name] is None else param_text(run.params[name])
    return str(getattr(run, name)) if name in ("nodes", "ranks_per_node", "world_size") else ""


def _canonical(cell: str) -> float | str:
    """`4096.0` matches `4096`, and `Ring` matches `ring`."""
    number = to_number(cell)
    return number if number is not None and math.isfinite(number) else cell.strip().casefold()


def _label(row: dict[str, str], key: Sequence[str]) -> str:
    return " ".join(f"{name}={row[name]}" for name in key) or "all runs"
