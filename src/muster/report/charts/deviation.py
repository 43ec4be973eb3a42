"""How far each figure is from the reference."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from muster.report.charts.chart import Chart, Series
from muster.results.verdict import Check

_MOST = 30


def deviation_charts(checks: Sequence[Check]) -> Iterator[Chart]:
    compared = [check for check in checks if check.deviation is not None]
    shown, note = compared, "The shading is the tolerance."
    if len(compared) > _MOST:
        shown = sorted(compared, key=lambda c: (c.passed, -abs(c.deviation or 0)))[:_MOST]
    several = len({check.metric for check in compared}) > 1
    series = {True: Series("met", "met"), False: Series("missed", "missed")}
    bands = set()
    for check in shown:
        percent = 100 / abs(check.expected or 1)
        name = f"{check.row} {check.metric}" if several else check.row
        series[check.passed].add(
            name, check.deviation or 0, (check.interval or 0) * percent or None
        )
        bands.add(round((check.allowed or 0) * percent, 6))
    band = bands.pop() if len(bands) == 1 else None
    note = note if band else ""
    if len(shown) < len(compared):
        note += f" The {_MOST} worst of {len(compared):,}."
    what = "deviation" if several or not shown else f"deviation of {shown[0].metric}"
    title = "Deviation from the reference"
    yield Chart(title, "deviation", f"{what} (%)", "", list(series.values()), note, band=band)
