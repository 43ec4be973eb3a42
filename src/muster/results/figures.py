"""Many records, reduced to one figure for each field."""

from __future__ import annotations

import itertools
import math
from array import array
from bisect import bisect
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from muster.core.measures import Reduce
from muster.results import cells
from muster.results.cells import Batch, Record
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

    def adopt(self, other: Summary, name: str, as_name: str | None = None) -> None:
        """Take a figure of `other`'s, unless there is one of that name already."""
        as_name = as_name or name
        if name in other.figures and as_name not in self.figures:
            self.figures[as_name] = other.figures[name]
            if name in other.spread:
                self.spread[as_name] = other.spread[name]

    def fill(self, other: Summary) -> None:
        for name in other.figures:
            self.adopt(other, name)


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
        summary = Summary(_of_table(batch for s in sections for batch in sheet.batches(s)))
    else:
        summary = _of_steps(sheet, sections, reduce, skip)
    once: dict[str, float] = {}
    names = {s.about.get("collective") for s in sections if s.records}
    for one in sections:
        prefix = f"{one.about.get('collective')}." if len(names) > 1 else ""
        merge(once, {prefix + name: value for name, value in one.figures.items()})
    merge(summary.figures, once)
    summary.figures = {name: summary.figures[name] for name in common_first(summary.figures)}
    return summary


class _Reducer:
    def __init__(self, reduce: Reduce, stride: int) -> None:
        self.reduce = reduce
        self.count = 0
        self.skipped = 0
        self._stride = stride
        self._kept = array("d")  # a sample for a median, and otherwise a value for each batch
        self._nan = False

    def take(self, values: array[float]) -> None:
        if not values:
            return
        if self.reduce in ("first", "last"):
            self._kept.append(values[0 if self.reduce == "first" else -1])
        else:
            total = sum(values)
            self._nan |= math.isnan(total)  # min, max and a median would pass over it in silence
            if self.reduce == "median":
                self._kept.extend(values[-self.count % self._stride :: self._stride])
            else:
                pick = {"min": min, "max": max}.get(self.reduce)
                self._kept.append(pick(values) if pick else total)
        self.count += len(values)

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
    ends: Sequence[int]  # how many values there are up to each of `ordered`
    if cells.recurring(values):  # to count them is then quicker than to sort them all
        times = Counter(values)
        ordered = sorted(times)
        ends = list(itertools.accumulate(map(times.__getitem__, ordered)))
    else:
        ordered, ends = sorted(values), range(1, len(values) + 1)
    for share in (0.25, 0.5, 0.75):
        place = share * (len(values) - 1)
        low, high = (ordered[bisect(ends, at)] for at in (math.floor(place), math.ceil(place)))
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
            steady = reducers[name].reduce in ("median", "mean")
            ahead[name] = skip if skip is not None else warm_up(values) if steady else 0
        for batch in sheet.batches(section):
            for name, column in batch.items():
                found = cells.numbers(column)
                dropped = max(0, min(ahead[name], len(found)))
                ahead[name] -= dropped
                reducers[name].skipped += dropped
                reducers[name].take(found[dropped:])
    summary = Summary()
    for name, reducer in reducers.items():
        if reducer.count and name != "steps":
            summary.figures[name], spread = reducer.result()
            if spread:
                summary.spread[name] = spread
    return summary


def _counts(batches: Iterable[Batch], fields: int) -> Counter[str]:
    """The values of each field, counted as far as `warm_up` depends on their number."""
    counts: Counter[str] = Counter()
    for batch in batches:
        counts.update({name: len(cells.numbers(column)) for name, column in batch.items()})
        if len(counts) == fields and min(counts.values()) >= 10 * _MOST_WARM_UP:
            break
    return counts


def _of_table(batches: Iterable[Batch]) -> dict[str, float]:
    """The largest size's row. Several collectives each get their name before their figures."""
    largest: dict[object, tuple[float, Record]] = {}
    peaks: dict[object, float] = {}
    sums: dict[str, float] = {}
    for batch in batches:
        for name in filter(lambda name: reduction(name) == "sum", batch):
            if found := cells.numbers(batch[name]):
                sums[name] = sums.get(name, 0) + sum(found)
        batch = _deciding_rows(batch)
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
    figures = {}
    for group, (_, row) in largest.items():
        prefix = f"{group}." if len(largest) > 1 and group else ""
        if group in peaks:
            row["peak_busbw_gb_s"] = peaks[group]
        for name, value in row.items():
            if isinstance(value, float) and name not in sums and name not in _NOT_FIGURES:
                figures[prefix + name] = value
    return figures | sums


def _deciding_rows(batch: Batch) -> Batch:
    """Of one collective's rows only two matter: the fastest, and the last of the largest size."""
    sizes, rates = batch.get("size_bytes"), batch.get("busbw_gb_s")
    if not (isinstance(sizes, array) and isinstance(rates, array)):
        return batch
    if len(set(batch.get("collective", ()))) > 1 or math.isnan(sum(sizes) + sum(rates)):
        return batch
    places = sorted({rates.index(max(rates)), len(sizes) - 1 - sizes[::-1].index(max(sizes))})
    return {name: [column[place] for place in places] for name, column in batch.items()}
