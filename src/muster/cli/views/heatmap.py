"""The heat map of `muster net path` in the terminal."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from typing import Any

import click

from muster.cli.views.output import one_line
from muster.network.pathfinder.heatmap import LEGEND, Cell, Grid, heat_map, rate_text

# A mark for each level as well as a colour, for pipes and logs.
_MARKS = "x#+-."
_COLOURS = ("magenta", "red", "yellow", "cyan", "green")
_MOST_CELLS = 64


def print_heat_map(document: Mapping[str, Any]) -> None:
    margin = max(map(len, document["hosts"]))
    room = max(40, shutil.get_terminal_size((160, 40)).columns - margin - 1)
    grid = heat_map(document, min(_MOST_CELLS, room // 2))
    figures = [len(rate_text(link["gb_s"])) + 2 for link in document["links"]]
    width = max(margin + 1, *figures) + 1
    if grid.hosts_per_cell == 1 and width * len(grid.labels) <= room:
        click.echo("GB/s from each row to each column; * is a hop of the ring, ! is slow.")
        click.echo(" " * margin + "".join(one_line(name).rjust(width) for name in grid.labels))
        cells = [[_figure(cell, width) for cell in row] for row in grid.rows]
    else:
        click.echo(_key(grid))
        cells = [[_mark(cell) for cell in row] for row in grid.rows]
    for name, row in zip(grid.labels, cells, strict=True):
        click.echo((one_line(name).ljust(margin) + "".join(row)).rstrip())
    click.echo()


def _figure(cell: Cell | None, width: int) -> str:
    if cell is None:
        return " " * width
    text = "!" * (cell.level < 3) + "*" * cell.in_ring + rate_text(cell.gb_s)
    return click.style(text.rjust(width), fg=_COLOURS[cell.level], bold=cell.in_ring)


def _mark(cell: Cell | None) -> str:
    return "  " if cell is None else click.style(f" {_MARKS[cell.level]}", fg=_COLOURS[cell.level])


def _key(grid: Grid) -> str:
    marks = ", ".join(f"{mark} {name}" for mark, name in zip(_MARKS, LEGEND, strict=True))
    each = grid.hosts_per_cell
    scale = f" Each is the slowest among {each} hosts by {each}." if each > 1 else ""
    return f"From each row to each column, in the same order: {marks}.{scale}"
