"""A sweep as a table for a paper: CSV, Markdown or LaTeX."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from muster.core.errors import InputError
from muster.core.text import printable
from muster.report.data import Choices, ReportData
from muster.report.sweep import Sweep
from muster.results import names
from muster.results.captions import warnings_cell
from muster.results.csvfile import csv_line
from muster.results.points import Point
from muster.results.stats import Estimate
from muster.results.tables import format_mean, warnings_column

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # `\\` would take them as its own
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
    "µ": r"$\mu$",
}


@dataclass(frozen=True)
class Pivot:
    axes: list[str]  # the first columns
    columns: list[tuple[str, str | None]]  # then each metric, at each value of `across`
    across: str | None
    rows: list[tuple[Sequence[str], list[Estimate | str]]]  # text says why there is no figure
    warnings: list[str]  # each row's
    reductions: dict[str, str]


def pivot(subject: ReportData, choices: Choices) -> Pivot:
    """One parameter's values go over the columns, if another is left for the rows."""
    sweep = Sweep(subject, choices)
    if not sweep.metrics:
        raise InputError("no run ended well with a figure, so there is no table.")
    across = sweep.across if choices.across or len(sweep.axes) > 1 else None
    metrics = sweep.metrics[:1] if across and not choices.metrics else sweep.metrics
    values: Sequence[str | None] = sweep.values[across] if across else [None]
    columns = [(metric, value) for metric in metrics for value in values]
    axes = sweep.others(across)
    axes = [name for name in sweep.values if name in axes or _follows(sweep, name, axes)]
    rows: list[tuple[Sequence[str], list[Estimate | str]]] = []
    warnings = []
    for place, group in sweep.groups(axes).items():
        warnings.append(warnings_cell(record for point in group for record in point.records))
        at = {point.params[across] if across else None: point for point in group}
        rows.append((place, [_cell(at.get(value), metric) for metric, value in columns]))
    return Pivot(axes, columns, across, rows, warnings, subject.reductions)


def as_csv(table: Pivot) -> str:
    """The means alone and in full, so that it can be a wide reference."""
    several = len({metric for metric, _ in table.columns}) > 1
    titles = [m if v is None else f"{m}_{v}" if several else v for m, v in table.columns]
    lines = [
        [*place, *(cell.mean if isinstance(cell, Estimate) else None for cell in cells)]
        for place, cells in table.rows
    ]
    return "".join(map(csv_line, _with_warnings(table, [*table.axes, *titles], lines)))


def as_markdown(table: Pivot) -> str:
    caption, header, *rows = _texts(table, _markdown)
    rule = ["---"] * len(table.axes) + ["--:"] * len(table.columns) + ["---"] * any(table.warnings)
    lines = [f"| {' | '.join(row)} |\n" for row in (header, rule, *rows)]
    return "".join([*(f"{text}\n\n" for text in caption), *lines])


def as_latex(table: Pivot) -> str:
    caption, header, *rows = _texts(table, _latex)
    first, width = len(table.axes), len(table.columns)
    above = [f"{'& ' * first}\\multicolumn{{{width}}}{{c}}{{{text}}} \\\\" for text in caption]
    lines = [
        f"\\begin{{tabular}}{{{'l' * first}{'r' * width}{'l' * any(table.warnings)}}}",
        r"\hline",
        *above,
        " & ".join(header) + r" \\",
        r"\hline",
        *(" & ".join(row) + r" \\" for row in rows),
        r"\hline",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


WRITERS = {"csv": as_csv, "markdown": as_markdown, "latex": as_latex}


def _follows(sweep: Sweep, name: str, axes: Sequence[str]) -> bool:
    """As `pp` follows `tp` in a list of layouts."""
    return len(sweep.values[name]) > 1 and len(sweep.groups([*axes, name])) == len(
        sweep.groups(axes)
    )


def _cell(point: Point | None, metric: str) -> Estimate | str:
    if point is None or point.good:
        return (point and point.figure(metric)) or ""
    record = point.records[0]
    full = record.failure and record.failure.cause.endswith("out-of-memory")
    return "OOM" if full else record.status


def _texts(table: Pivot, escape: Callable[[str], str]) -> list[list[str]]:
    """The caption, if there is one; the header; and the rows."""
    metrics = [*dict.fromkeys(_title(table, metric) for metric, _ in table.columns)]
    caption = metrics if table.across and len(metrics) == 1 else []
    header = list(table.axes)
    for metric, value in table.columns:
        words = [_title(table, metric)] * (not caption)
        header.append(", ".join(words if value is None else [*words, f"{table.across}={value}"]))
    rows = [
        [*place, *(c if isinstance(c, str) else format_mean(c.mean, c.interval) for c in cells)]
        for place, cells in table.rows
    ]
    lines = (caption, *_with_warnings(table, header, rows))
    return [[escape(" ".join(printable(text).split())) for text in line] for line in lines]


def _title(table: Pivot, metric: str) -> str:
    return ", ".join(filter(None, [names.title(metric), table.reductions.get(metric)]))


def _with_warnings(table: Pivot, header: list[str], rows: list[list[Any]]) -> list[list[Any]]:
    if not any(table.warnings):
        return [header, *rows]
    marked = ([*row, cell] for row, cell in zip(rows, table.warnings, strict=True))
    return [[*header, warnings_column(header)], *marked]


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def _latex(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in text).replace("--", "-{}-")
