"""The page's tables of figures."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from muster.core.manifest import param_text
from muster.core.record import RunRecord
from muster.report.html import Child, Html, element, table
from muster.report.subject import Subject
from muster.results import names
from muster.results.csvfile import to_number
from muster.results.figures import Spread
from muster.results.points import headline
from muster.results.tables import format_cell, format_mean
from muster.results.verdict import Check
from muster.sizing.rates import above_the_peak

_MOST_ROWS = 5000
_MOST_METRICS = 40
_TONES = {"ok": "good", "met": "good", "failed": "bad", "timeout": "bad", "missed": "bad"}


def pill(word: str) -> Html:
    return element("span", word, class_=f"pill {_TONES.get(word, 'plain')}")


def link(text: str, target: Path, page: Path) -> Html:
    relative = os.fsencode(os.path.relpath(target, page.parent))
    return element("a", text, href="./" + quote(relative))


def runs_table(subject: Subject, page: Path) -> Child:
    records = subject.records[:_MOST_ROWS]
    swept = list(subject.points[0].params)
    main = headline(records, (check.metric for check in subject.checks))
    every = list(dict.fromkeys([*main, *(name for r in records for name in r.metrics)]))
    kinds = {name: "number" + " more" * (name not in main) for name in every[:_MOST_METRICS]}
    repeats = any(record.run.repeat for record in records)

    def row(record: RunRecord) -> list[Html]:
        findings = subject.findings(record)
        spread = findings.spread
        notes = "; ".join(filter(None, [*findings.notes, above_the_peak(record.metrics)]))
        name = link(record.id, subject.path(record), page) if record.attempts else record.id
        values = map(record.params.get, swept)
        return [
            element("td", element("code", name)),
            *(_text("" if value is None else param_text(value)) for value in values),
            *[_text(str(record.run.repeat))] * repeats,
            element("td", pill(record.status), element("small", notes) if notes else None),
            *(_median(record.metrics.get(n), spread.get(n), kind) for n, kind in kinds.items()),
        ]

    first = ["run", *swept, *["repeat"] * repeats, "status"]
    headers = [*map(_header, first), *(_header(names.title(n), k, n) for n, k in kinds.items())]
    controls = [element("input", type="search", placeholder="Filter", aria_label="Filter rows")]
    if len(kinds) > len(main):
        controls.append(element("label", element("input", type="checkbox"), " every metric"))
    note = "Under a median over the steps is the middle half of them, after warm-up."
    body = table(headers, map(row, records))
    return [
        element("div", controls, class_="controls") if len(records) > 8 or controls[1:] else None,
        body,
        _note(note if "\u2013" in body else "", len(records), len(subject.records)),
    ]


def means_table(subject: Subject) -> Child:
    if not any(len(point.good) > 1 for point in subject.points):
        return None
    metrics = headline(subject.records, (check.metric for check in subject.checks))
    metrics = [name for name in metrics if name != "step"][:_MOST_METRICS]
    headers = [*map(_header, [*subject.points[0].params, "repeats"])]
    headers += [_header(names.title(name), "number", name) for name in metrics]
    rows = (
        [
            *map(_text, [*point.params.values(), str(len(point.good))]),
            *(_mean(f.mean, f.interval) if f else _text("") for f in map(point.figure, metrics)),
        ]
        for point in subject.points[:_MOST_ROWS]
    )
    note = "The mean of the repeats that ended well, ± its 95% confidence interval."
    return [table(headers, rows), _note(note, _MOST_ROWS, len(subject.points))]


def checks_table(checks: Sequence[Check]) -> Child:
    if not checks:
        return None
    headers = [*map(_header, ("row", "metric", "verdict"))]
    headers += [_header(name, "number") for name in ("result", "expected", "deviation")]
    rows = (
        [
            *map(_text, (check.row, check.metric)),
            element("td", pill("met" if check.passed else "missed")),
            _mean(check.value, check.interval),
            _mean(check.expected, None),
            _number(check.deviation, "" if check.deviation is None else f"{check.deviation:+.2f}%"),
            element("td", check.remark, class_="prose"),
        ]
        for check in sorted(checks, key=lambda check: check.passed)[:_MOST_ROWS]
    )
    return [table([*headers, _header("remark")], rows), _note("", _MOST_ROWS, len(checks))]


def _header(text: str, kind: str | None = None, title: str | None = None) -> Html:
    return element("th", element("button", text, title=title), class_=kind, scope="col")


def _text(text: str) -> Html:
    return element("td", text, data_sort=_sort_key(to_number(text)))


def _number(value: float | None, *shown: Child, kind: str = "number") -> Html:
    return element("td", *shown, class_=kind, data_sort=_sort_key(value))


def _mean(value: float | None, interval: float | None) -> Html:
    mean, sign, rest = format_mean(value, interval).partition(" ± ")
    return _number(value, mean, element("span", sign + rest, class_="dim") if sign else None)


def _median(value: float | None, spread: Spread | None, kind: str) -> Html:
    below = None
    if spread and spread.q1 != spread.q3:
        below = element("small", f"{format_cell(spread.q1)}\u2013{format_cell(spread.q3)}")
    return _number(value, format_cell(value), below, kind=kind)


def _sort_key(value: float | None) -> str | None:
    return repr(value) if value is not None and math.isfinite(value) else None


def _note(text: str, shown: int, total: int) -> Child:
    text += f" The first {shown:,} of {total:,} rows." if shown < total else ""
    return element("p", text, class_="note") if text else None
