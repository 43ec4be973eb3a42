"""Results as lists of plain dicts, which `pandas.DataFrame` and `csv.DictWriter` take."""

from __future__ import annotations

import math
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from muster.core.record import RunRecord
from muster.results.captions import warnings_cell
from muster.results.cells import plain
from muster.results.names import BOOKKEEPING
from muster.results.tables import stored_records, warnings_column
from muster.store.files import Store

Row = dict[str, Any]

# A parameter keeps the text that was typed, so `lr: 3e-4` is stored as text.
_EXPONENT = re.compile(r"-?\d(\.\d+)?[eE][-+]?\d\d?")


def run_rows(runs: Sequence[RunRecord]) -> list[Row]:
    """The columns of results.csv, and the parameters that were not swept."""
    heads = aligned(map(_head, runs))
    rows = aligned(
        head | {"status": run.status} | figure_cells(run.metrics, {*BOOKKEEPING, *head})
        for run, head in zip(runs, heads, strict=True)
    )
    for run, row in zip(runs, rows, strict=True):
        row[warnings_column(list(row))] = warnings_cell([run])
    return rows


def record_rows(store: Store, runs: Sequence[RunRecord]) -> list[Row]:
    """The same of records.csv."""
    # A run that is yet to start has only an older result in its folder.
    started = [run for run in runs if run.attempts]
    return aligned(
        head | figure_cells(record, head)
        for run, head in zip(started, aligned(map(_head, started)), strict=True)
        for record in stored_records(store, run.id)
    )


def figure_cells(figures: Mapping[str, Any], taken: Container[str]) -> Row:
    """A step is 3 and not 3.0, and NaN stays a number."""
    return {
        f"metric.{name}" if name in taken else name: (
            plain(value) if isinstance(value, float) and math.isfinite(value) else value
        )
        for name, value in figures.items()
    }


def aligned(rows: Iterable[Row]) -> list[Row]:
    """Each row gets every column, with None where it has no value."""
    rows = list(rows)
    columns = dict.fromkeys(name for row in rows for name in row)
    return [columns | row for row in rows]


def _head(run: RunRecord) -> Row:
    head: Row = {"id": run.id, "repeat": run.run.repeat}
    for name, value in run.params.items():
        number = isinstance(value, str) and _EXPONENT.fullmatch(value)
        head[f"param.{name}" if name in BOOKKEEPING else name] = float(value) if number else value
    return head
