"""Records as CSV and JSON text, a batch at a time."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence

from muster.results import cells
from muster.results.cells import Batch, Column
from muster.results.cells import plain as plain
from muster.results.csvfile import csv_cell


def csv_lines(batch: Batch, fields: Sequence[str], before: Sequence[object] = ()) -> str:
    """The batch under the columns `fields`, with the cells `before` at the start of each row."""
    size = cells.length(batch)
    columns = [[csv_cell(cell)] * size for cell in before]
    for name in fields:
        column = batch.get(name, [""] * size)
        columns.append(_numerals(column) or list(map(csv_cell, column)))
    return "\r\n".join(map(",".join, zip(*columns, strict=True))) + "\r\n"


def json_objects(batch: Batch) -> list[str]:
    texts = [_numerals(column) for column in batch.values()]
    if not all(texts):
        return [json.dumps({n: plain(v) for n, v in row.items()}) for row in cells.rows(batch)]
    slots = (json.dumps(name).replace("%", "%%") + ": %s" for name in batch)
    template = "{" + ", ".join(slots) + "}"
    return [template % row for row in zip(*texts, strict=True)]


def _numerals(column: Column) -> list[str]:
    """The quick way, for a column of finite numbers alone. Empty for any other."""
    try:
        if not math.isfinite(sum(column)):  # type: ignore[arg-type]
            return []
    except TypeError:
        return []
    if cells.constant(column):
        return [repr(column[0]).removesuffix(".0")] * len(column)
    return (",".join(map(repr, column)) + ",").replace(".0,", ",").split(",")[:-1]
