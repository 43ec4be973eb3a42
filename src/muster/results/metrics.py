"""A run's figures, read from its logs and files."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from muster.core.measures import Metric, Reduce
from muster.results import steplog
from muster.results.csvfile import to_number
from muster.results.lines import blocks
from muster.results.names import REDUCE
from muster.results.series import Series
from muster.results.steplog import Record

# `score=(\S+)` also captures what is stuck to the number, as in `0.5,` or `12ms`.
_LEADING_NUMBER = re.compile(
    r"[-+]?(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)(?:\.\d*)?|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
    r"|nan\b|inf(?:inity)?\b)",
    re.IGNORECASE,
)
_MAX_FIELDS = 200


def measure(
    metrics: Sequence[Metric],
    logs: Sequence[Path],
    run_folder: Path,
    on_record: Callable[[Record], None] = lambda record: None,
) -> dict[str, float]:
    """Each figure comes from the first of `logs` that has it, so that one which every rank prints
    counts once, and one which only the last rank prints is still found."""
    figures: dict[str, float] = {}
    own: dict[str, float] = {}
    for log in logs:
        wanted = [m for m in metrics if m.file is None and m.name not in own]
        if figures and not wanted:
            break
        reader = _Reader(wanted, None if figures else on_record)
        reader.read(log)
        own |= reader.own_figures()
        figures = figures or reader.common_figures()
    for metric in metrics:
        if metric.file:
            reader = _Reader([metric], None)
            for path in sorted(run_folder.glob(metric.file)):
                reader.read(path)
            own |= reader.own_figures()
    # A metric that the user defined never falls back on a built-in one of the same name.
    declared = [metric.name for metric in metrics]
    figures = {name: value for name, value in figures.items() if name not in declared}
    return figures | {name: own[name] for name in declared if name in own}


class _Reader:
    def __init__(
        self, metrics: Sequence[Metric], on_record: Callable[[Record], None] | None
    ) -> None:
        self._on_record = on_record
        self._common: dict[str, Series] = {}
        self._own = {m.name: Series(m.reduce or _default(m), m.skip) for m in metrics}
        self._patterns = [(m, re.compile(m.pattern, re.MULTILINE)) for m in metrics if m.pattern]
        self._fields = [metric for metric in metrics if metric.source]

    def read(self, path: Path) -> None:
        if not path.is_file():
            return
        with path.open("rb") as file:
            for text in blocks(file):
                for metric, pattern in self._patterns:
                    self._search(text, pattern, self._own[metric.name])
                if self._on_record or self._fields:
                    for record in steplog.records(text):
                        self._take(record)

    def own_figures(self) -> dict[str, float]:
        return _results(self._own)

    def common_figures(self) -> dict[str, float]:
        return _results(self._common)

    @staticmethod
    def _search(text: str, pattern: re.Pattern[str], series: Series) -> None:
        group = pattern.groupindex.get("value", 1)
        for match in pattern.finditer(text):
            if number := _LEADING_NUMBER.match((match[group] or "").strip()):
                series.add(float(number[0].replace(",", "")))

    def _take(self, record: Record) -> None:
        for metric in self._fields:
            value = record.get(metric.source or "")
            wanted = all(_equal(record.get(field), text) for field, text in metric.where.items())
            if wanted and isinstance(value, float):
                self._own[metric.name].add(value)
        if self._on_record:
            self._on_record(record)
            for name, value in record.items():
                if isinstance(value, float):
                    if name not in self._common and len(self._common) < _MAX_FIELDS:
                        self._common[name] = Series(REDUCE.get(name, "median"))
                    if name in self._common:
                        self._common[name].add(value)


def _default(metric: Metric) -> Reduce:
    return "last" if metric.pattern else REDUCE.get(metric.source or "", "median")


def _equal(value: float | str | None, text: str) -> bool:
    return value is not None and value in (text, to_number(text))


def _results(series: dict[str, Series]) -> dict[str, float]:
    return {name: value for name, one in series.items() if (value := one.result()) is not None}
