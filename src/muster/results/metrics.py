"""The metrics that a user defines: by a pattern, or from a field of a known format."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from muster.core.measures import Metric
from muster.results import cells
from muster.results.cells import Batch, Value
from muster.results.figures import Summary, summarize
from muster.results.sheet import Sheet


class Patterns:
    """Collects what each pattern matches in the text that it is shown."""

    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._searches = [
            (metric, re.compile(metric.pattern, re.MULTILINE), Sheet("pattern"))
            for metric in metrics
            if metric.pattern
        ]

    def __bool__(self) -> bool:
        return bool(self._searches)

    def search(self, text: str) -> None:
        for _, pattern, sheet in self._searches:
            group = pattern.groupindex.get("value", 1)
            # `score=(\S+)` also captures what is stuck to the number, as in `0.5,` or `12ms`.
            if found := [match[group] or "" for match in pattern.finditer(text)]:
                sheet.add_batch({"value": cells.numbers(cells.column(found, numbers_only=True))})

    def summary(self) -> Summary:
        summary = Summary()
        for metric, _, sheet in self._searches:
            found = summarize(sheet, reduce=metric.reduce or "last", skip=metric.skip)
            summary.adopt(found, "value", metric.name)
        return summary


def from_field(metric: Metric, sheets: Sequence[Sheet]) -> Summary:
    """From the first of `sheets` that has the field, in records that meet `where`."""
    summary = Summary()
    for sheet in sheets:
        wanted = cells.field_name(metric.source or "")
        names = [metric.source, *(f for f in sheet.fields if cells.field_name(f) == wanted)]
        if name := next((name for name in names if name in sheet.fields), None):
            narrowed = _narrowed(sheet, name, metric)
            summary.adopt(summarize(narrowed, None, metric.reduce, metric.skip), name, metric.name)
        elif not metric.where:  # it may be a figure that is printed once
            summary.adopt(summarize(sheet), metric.source or "", metric.name)
        if summary.figures:
            break
    return summary


def _narrowed(sheet: Sheet, name: str, metric: Metric) -> Sheet:
    narrowed = Sheet(sheet.format)
    # With the sizes, the figure is the largest one's.
    by_size = metric.reduce is None and "step" not in sheet.fields
    for section in sheet.sections:
        narrowed.begin()
        for batch in sheet.batches(section):
            if name not in batch or not metric.where.keys() <= batch.keys():
                continue
            kept: Batch = {n: batch[n] for n in (name, "size_bytes" * by_size) if n in batch}
            if metric.where:
                places = [
                    at
                    for at in range(cells.length(batch))
                    if all(_equal(batch[field][at], text) for field, text in metric.where.items())
                ]
                kept = {
                    n: cells.packed([column[at] for at in places]) for n, column in kept.items()
                }
            narrowed.add_batch(kept)
    return narrowed


def _equal(value: Value | None, text: str) -> bool:
    return value is not None and value in (text, cells.cell(text))
