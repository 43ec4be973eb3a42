"""The table of runs in the terminal, as `run` and `status` print it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click

from muster.cli.views.output import one_line, print_table
from muster.core.record import RunRecord
from muster.results.captions import Warnings, reductions, reductions_line
from muster.results.tables import format_cell

_MOST_WARNINGS = 50


def print_runs(records: Sequence[RunRecord], columns: list[str], rows: list[list[Any]]) -> None:
    """`rows` has one for each record."""
    lines = [list(map(format_cell, row)) for row in rows]
    metrics = [name.removeprefix("metric.") for name in columns[columns.index("status") + 1 :]]
    if warnings := Warnings(records):
        columns = [*columns, "warnings"]
        for record, line in zip(records, lines, strict=True):
            line.append(warnings.marks([record]))
    print_table(columns, lines)
    if caption := reductions_line(reductions(records), metrics):
        click.echo(f"\n{one_line(caption)}")


def warning_lines(records: Sequence[RunRecord]) -> list[str]:
    return [one_line(line) for line in Warnings(records).lines(_MOST_WARNINGS)]
