"""Bringing two tables into one shape: the same names, and a row for each point."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from muster.core.errors import InputError, suggest
from muster.core.measures import Table
from muster.results.compare.keys import is_setting
from muster.results.compare.sides import Row, canonical, figure, find, from_rows, key_of
from muster.results.names import BOOKKEEPING


@dataclass(frozen=True)
class Wide:
    """A table with a column for each value of one parameter."""

    columns: tuple[str, ...] = ()  # that parameter, or the columns themselves
    value: str | None = None  # the metric in their cells


def column(table: Table, name: str) -> str:
    if (found := find(name, table.columns)) is None:
        message = f'there is no column "{name}". {suggest(name, table.columns)}'
        raise InputError(message, table.source)
    return found


def renamed(table: Table, names: Mapping[str, str]) -> Table:
    def each(some: Sequence[str]) -> tuple[str, ...]:
        return tuple(names.get(name, name) for name in some)

    columns = each(table.columns)
    if twice := [name for name, times in Counter(columns).items() if times > 1]:
        raise InputError(f'two columns would be called "{twice[0]}". Rename one.', table.source)
    params = None if table.params is None else each(table.params)
    return replace(table, columns=columns, params=params, swept=each(table.swept))


def named_like(table: Table, other: Table) -> Table:
    free = [name for name in other.columns if name not in table.columns]
    names = {}
    for name in table.columns:
        # A parameter and a metric of one name are two things.
        choices = [c for c in free if c not in (other.params or ()) or "metric." not in name]
        if name not in other.columns and (found := find(name, choices)):
            names[name] = found
            free.remove(found)
    return renamed(table, names)


def filtered(table: Table, where: Mapping[str, str]) -> Table:
    for name, value in where.items():
        if (found := find(name, table.columns)) is None:
            continue
        rows, wanted = table.dicts(), key_of({found: value}, [found])
        kept = [at for at, row in enumerate(rows) if key_of(row, [found]) == wanted]
        if not kept:
            choices = list(dict.fromkeys(row[found] for row in rows))[:20]
            raise InputError(f"no row has {found}={value}. {suggest(value, choices)}", table.source)
        lines = tuple(table.lines[at] for at in kept)
        table = replace(table, rows=tuple(table.rows[at] for at in kept), lines=lines)
    return table


def spread_metrics(table: Table) -> Table:
    """`seq,metric,value`, with a row for each figure, as a column for each metric."""
    name, value = find("metric", table.columns), find("value", table.columns)
    if not name or not value or table.params is not None:
        return table
    others = [c for c in table.columns if c not in (name, value) and c.lower() != "unit"]
    points: dict[object, tuple[int, Row]] = {}
    for at, row in enumerate(table.dicts()):
        fresh = table.lines[at], {c: row[c] for c in others}
        _, point = points.setdefault(key_of(row, others), fresh)
        if row[name] in point:
            raise InputError(
                f"this row gives {row[name]} a second time. Remove one.", table.place(at)
            )
        point[row[name]] = row[value]
    lines, rows = zip(*points.values(), strict=True)
    return from_rows(table.source, rows, lines)


def lengthened(wide: Table, long: Table, told: Wide | None, metrics: Sequence[str]) -> Table | None:
    """`wide` with a row for each cell, if its columns are the values of one of `long`'s.
    `metrics` are those that the cells could be."""
    spare = [n for n in wide.columns if n not in long.columns and n not in BOOKKEEPING]
    spare = [n for n in spare if any(figure(row[n]) is not None for row in wide.dicts())]
    axes = [name for name in long.params or long.columns if name not in wide.columns]
    named = told.columns if told else ()
    if len(named) == 1 and (axis := find(named[0], axes)):
        axes = [axis]
    elif named:
        if not all(find(name, wide.columns) for name in named):
            return None
        spare = [column(wide, name) for name in named]
    matches = {axis: _values(spare, long, axis, loosely=bool(told)) for axis in axes}
    axis = max(matches, key=lambda axis: len(matches[axis]), default=None)
    if axis is None or not matches[axis]:
        return None
    spare = [n for n in spare if n in matches[axis] or not (n == "step" or is_setting(wide, n))]
    if rivals := [a for a in matches if a != axis and len(matches[a]) == len(matches[axis])]:
        message = f"its columns could be values of {axis} or of {rivals[0]}."
        raise InputError(f"{message} Say which with `wide`.", wide.source)
    value = _value(wide, told, [name for name in metrics if name != axis], axis)
    rows, lines = [], []
    for line, row in zip(wide.lines, wide.dicts(), strict=True):
        rest = {name: cell for name, cell in row.items() if name not in spare}
        rows += [rest | {axis: matches[axis].get(name, name), value: row[name]} for name in spare]
        lines += [line] * len(spare)
    return from_rows(wide.source, rows, lines)


def _values(headers: Sequence[str], long: Table, axis: str, loosely: bool) -> dict[str, str]:
    """The value of `axis` that each header stands for. Loosely, `toks_8` stands for 8."""
    at = long.columns.index(axis)
    values = {canonical(row[at]): row[at] for row in long.rows}
    found = {}
    for header in headers:
        last = re.split(r"[_ =]", header)[-1] if loosely else header
        for choice in (last, header):
            if canonical(choice) in values:
                found[header] = values[canonical(choice)]
    return found


def _value(wide: Table, told: Wide | None, metrics: Sequence[str], axis: str) -> str:
    if told and told.value:
        return find(told.value, metrics) or told.value
    if len(choices := [name for name in metrics if name not in wide.columns]) == 1:
        return choices[0]
    raise InputError(
        f"it has a column for each {axis}, and does not say which metric they hold. Say so with "
        f"--wide {axis}=METRIC, or in `expect` with `wide: {{columns: {axis}, value: METRIC}}`."
        + (f" The metrics are: {', '.join(choices)}." if choices else ""),
        wide.source,
    )
