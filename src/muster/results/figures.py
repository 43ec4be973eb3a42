"""Many records, reduced to one figure for each field."""

from __future__ import annotations

import math
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from muster.core.mask import without_credentials
from muster.core.measures import Reduce
from muster.results import cells, units
from muster.results.cells import Batch, Column, Record
from muster.results.names import common_first, reduction
from muster.results.sheet import Section, Sheet, merge

_SORTED = 4_000_000  # beyond this many values in all, medians are those of an even sample
_SORTED_EACH = 1_000_000
_MAX_COLLECTIVES = 50
_MOST_WARM_UP = 10
_NOT_FIGURES = ("steps", "count", "root", "iterations")


@dataclass(frozen=True)
class Spread:
    """Of the values behind a median."""

    q1: float
    q3: float
    count: int
    warm_up: int  # values left out


@dataclass
class Summary:
    figures: dict[str, float] = field(default_factory=dict)
    spread: dict[str, Spread] = field(default_factory=dict)
    reductions: dict[str, str] = field(default_factory=dict)
    refused: set[str] = field(default_factory=set)  # printed, but not so that it could be read
    warnings: dict[str, str] = field(default_factory=dict)  # by metric

    def __contains__(self, name: str) -> bool:
        return name in self.figures or name in self.refused

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.figures, *self.warnings]))

    def put(self, name: str, value: float, reduced_by: str) -> None:
        self._forget(name)
        self.figures[name], self.reductions[name] = value, reduced_by

    def refuse(self, name: str, text: str) -> None:
        self._forget(name)
        self.refused.add(name)
        self.warnings[name] = f"{name} has no figure, since its value {_cited(text)} cannot be read"
        if (found := units.quantity(text)) and found[1]:
            wanted = units.of_name(name)
            advice = f" as {wanted}" if wanted else ". End the name with a unit, as in time_ms"
            self.warnings[name] += advice

    def adopt(self, other: Summary, name: str, as_name: str | None = None) -> None:
        """Take what `other` has for a name, unless that name is settled already."""
        as_name = as_name or name
        if as_name in self:
            return
        if name in other.figures:
            self.put(as_name, other.figures[name], other.reductions[name])
        if name in other.spread:
            self.spread[as_name] = other.spread[name]
        if name in other.refused:
            self.refused.add(as_name)
        if name in other.warnings:
            self.warnings[as_name] = other.warnings[name]

    def fill(self, other: Summary) -> None:
        for name in other.names:
            self.adopt(other, name)

    def _forget(self, name: str) -> None:
        for known in (self.figures, self.spread, self.reductions, self.warnings):
            known.pop(name, None)
        self.refused.discard(name)


def _cited(text: str) -> str:
    return f'"{without_credentials(text)[:60]}"'


def warm_up(values: int) -> int:
    """The first tenth, at least 1 and at most 10, as long as one remains."""
    return min(values - 1, max(1, values // 10), _MOST_WARM_UP)


def summarize(
    sheet: Sheet,
    section: Section | None = None,
    reduce: Reduce | None = None,
    skip: int | None = None,
) -> Summary:
    """Of one section, or of all. `reduce` and `skip` override what each field's name implies."""
    sheet.flush()
    sections = sheet.sections if section is None else [section]
    if sheet.by_size and reduce is None:
        summary = _of_table(batch for s in sections for batch in sheet.batches(s))
    else:
        summary = _of_steps(sheet, sections, reduce, skip)
    for name, value in printed_once(sections).items():
        both: Record = {name: summary.figures[name]} if name in summary.figures else {}
        merge(both, {name: value})
        if both[name] is not value:
            continue
        if isinstance(value, float):
            summary.put(name, value, "max" if reduction(name) in ("max", "sum") else "last")
        elif name in summary or name in sheet.numeric or _meant_as_number(name, value):
            summary.refuse(name, value)
    summary.figures = {name: summary.figures[name] for name in common_first(summary.figures)}
    return summary


def printed_once(sections: Sequence[Section]) -> Record:
    once: Record = {}
    names = {s.about.get("collective") for s in sections if s.records}
    for one in sections:
        prefix = f"{one.about.get('collective')}." if len(names) > 1 else ""
        merge(once, {prefix + name: value for name, value in one.figures.items()})
    return once


def _meant_as_number(name: str, text: str) -> bool:
    """For a field that has only ever been text."""
    return units.is_numeric(name) or (reduction(name) != "last" and bool(units.quantity(text)))


class _Reducer:
    def __init__(self, reduce: Reduce, stride: int) -> None:
        self.reduce = reduce
        self.count = 0
        self.skipped = 0
        self.text: str | None = None  # the latest value that is no number
        self.spoilt = False  # the figure would depend on such a value
        self._stride = stride
        self._kept = array("d")  # a sample for a median, and otherwise a value for each batch
        self._nan = False

    def take(self, column: Column) -> None:
        """`column` has no gaps."""
        if not column:
            return
        values = cells.numbers(column)
        texts = [] if len(values) == len(column) else [c for c in column if isinstance(c, str)]
        if self.reduce in ("last", "median"):
            self.spoilt = isinstance(column[-1], str)
        elif self.reduce == "first":
            self.spoilt |= not self.count and isinstance(column[0], str)
        else:
            self.spoilt |= bool(texts)
        if texts:
            self.text = texts[-1]
        if values:
            self._keep(values)
            self.count += len(values)

    def _keep(self, values: array[float]) -> None:
        if self.reduce in ("first", "last"):
            self._kept.append(values[0 if self.reduce == "first" else -1])
            return
        total = sum(values)
        self._nan |= math.isnan(total)  # min, max and a median would pass over it in silence
        if self.reduce == "median":
            self._kept.extend(values[-self.count % self._stride :: self._stride])
        else:
            pick = {"min": min, "max": max}.get(self.reduce)
            self._kept.append(pick(values) if pick else total)

    def result(self) -> tuple[float, Spread | None]:
        kept = self._kept
        if self._nan:
            return math.nan, None
        if self.reduce == "median":
            q1, median, q3 = _quartiles(kept)
            return median, Spread(q1, q3, self.count, self.skipped)
        if self.reduce in ("sum", "mean"):
            return sum(kept) / (self.count if self.reduce == "mean" else 1), None
        choices = {"first": kept[0], "last": kept[-1], "min": min(kept), "max": max(kept)}
        return choices[self.reduce], None


def _quartiles(values: array[float]) -> Iterator[float]:
    ordered = sorted(values)
    for share in (0.25, 0.5, 0.75):
        place = share * (len(values) - 1)
        low, high = ordered[math.floor(place)], ordered[math.ceil(place)]
        yield low if low == high else float(f"{low + (high - low) * (place % 1):.15g}")


def _of_steps(
    sheet: Sheet, sections: Sequence[Section], reduce: Reduce | None, skip: int | None
) -> Summary:
    rows = sum(section.records for section in sections)
    stride = max(1, -(-rows * len(sheet.fields) // _SORTED), -(-rows // _SORTED_EACH))
    while math.gcd(stride, 30) > 1:  # or it could fall in with a job's own rhythm
        stride += 1
    reducers = {name: _Reducer(reduce or reduction(name), stride) for name in sheet.fields}
    for section in sections:
        ahead = _counts(sheet.batches(section), len(reducers))
        for name, values in ahead.items():
            steady = reducers[name].reduce in ("median", "mean") and reduction(name) == "median"
            ahead[name] = skip if skip is not None else warm_up(values) if steady else 0
        for batch in sheet.batches(section):
            for name, column in batch.items():
                found = _printed(column)
                dropped = max(0, min(ahead[name], len(found)))
                ahead[name] -= dropped
                reducers[name].skipped += dropped
                reducers[name].take(found[dropped:])
    summary = Summary()
    for name, reducer in reducers.items():
        if name == "steps":
            continue
        if reducer.text is not None and reducer.spoilt:
            if reducer.count or name in sheet.numeric or _meant_as_number(name, reducer.text):
                summary.refuse(name, reducer.text)
        elif reducer.count:
            value, spread = reducer.result()
            summary.put(name, value, reducer.reduce)
            if spread:
                summary.spread[name] = spread
            if spread and reducer.text is not None:
                summary.warnings[name] = (
                    f"{name} leaves out values that cannot be read, such as {_cited(reducer.text)}"
                )
    return summary


def _printed(column: Column) -> Column:
    return column if isinstance(column, array) else [cell for cell in column if cell is not None]


def _counts(batches: Iterable[Batch], fields: int) -> Counter[str]:
    """The values of each field, counted as far as `warm_up` depends on their number."""
    counts: Counter[str] = Counter()
    for batch in batches:
        counts.update({name: len(_printed(column)) for name, column in batch.items()})
        if len(counts) == fields and min(counts.values()) >= 10 * _MOST_WARM_UP:
            break
    return counts


def _of_table(batches: Iterable[Batch]) -> Summary:
    """The largest size's row. Several collectives each get their name before their figures."""
    largest: dict[object, tuple[float, Record]] = {}
    peaks: dict[object, float] = {}
    sums: dict[str, float] = {}
    for batch in batches:
        for name in filter(lambda name: reduction(name) == "sum", batch):
            if found := cells.numbers(batch[name]):
                sums[name] = sums.get(name, 0) + sum(found)
        nothing = [None] * cells.length(batch)
        columns = (batch.get(name, nothing) for name in ("collective", "size_bytes", "busbw_gb_s"))
        places = {}
        for place, (group, size, bandwidth) in enumerate(zip(*columns, strict=True)):
            size = size if isinstance(size, float) else -1.0
            if group not in largest and len(largest) >= _MAX_COLLECTIVES:
                continue
            if group not in largest or size >= largest[group][0]:
                largest[group], places[group] = (size, {}), place
            if isinstance(bandwidth, float):
                peaks[group] = max(bandwidth, peaks.get(group, bandwidth))
        for group, place in places.items():
            largest[group][1].update(*cells.rows({n: [c[place]] for n, c in batch.items()}))
    summary = Summary()
    for group, (_, row) in largest.items():
        prefix = f"{group}." if len(largest) > 1 and group else ""
        if group in peaks:
            row["peak_busbw_gb_s"] = peaks[group]
        for name, value in row.items():
            if isinstance(value, float) and name not in sums and name not in _NOT_FIGURES:
                peak = name == "peak_busbw_gb_s"
                summary.put(prefix + name, value, "max" if peak else "largest size")
    for name, total in sums.items():
        summary.put(name, total, "sum")
    return summary
