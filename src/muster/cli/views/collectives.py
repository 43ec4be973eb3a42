"""The table of `muster bench collectives`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click

from muster.app.result import Result
from muster.cli.views.output import print_table
from muster.results.tables import format_cell, stored_records
from muster.store.files import Store

_FIGURES = ("time_us", "algbw_gb_s", "busbw_gb_s", "wrong")


def print_sizes(result: Result) -> None:
    """A row for each size. Libraries stand side by side, each with its ratio to the first."""

    rows: dict[tuple[str, int, int], dict[str, Any]] = {}
    # A library's failed run may have timed another library.
    for run in (run for run in result.runs if run.status == "ok" or "variant" not in run.params):
        for record in stored_records(Store(result.out), run.id):
            if "size_bytes" in record:
                key = run.params["collective"], run.run.repeat, int(record["size_bytes"])
                rows.setdefault(key, {})[str(run.params.get("variant", ""))] = record
    names = list(dict.fromkeys(str(run.params.get("variant", "")) for run in result.runs))
    if len(names) > 1:
        columns = [f"{name} busbw_gb_s" for name in names] + [f"{n}/{names[0]}" for n in names[1:]]
        cells = [_side_by_side([row.get(name, {}) for name in names]) for row in rows.values()]
    else:
        columns = list(_FIGURES)
        cells = [[row[names[0]].get(name) for name in _FIGURES] for row in rows.values()]
    if rows:
        lines = [(key[0], key[2], *figures) for key, figures in zip(rows, cells, strict=True)]
        print_table(
            ["collective", "size_bytes", *columns], [list(map(format_cell, line)) for line in lines]
        )
        click.echo()


def _side_by_side(records: Sequence[dict[str, Any]]) -> list[Any]:
    first, *others = (record.get("algbw_gb_s") for record in records)
    ratios = [f"{other / first:.2f}x" if first and other else None for other in others]
    return [*(record.get("busbw_gb_s") for record in records), *ratios]
