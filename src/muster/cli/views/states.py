"""What `status`, `cancel` and `run --detach` print."""

from __future__ import annotations

import click

from muster.app.state import State
from muster.cli.views.output import print_json
from muster.cli.views.runtable import print_runs, warning_lines
from muster.core.hostlist import fold
from muster.core.text import printable
from muster.results.tables import format_cell, results_table

_MOST_FAILURES = 5


def show(state: State, as_json: bool) -> None:
    if as_json:
        print_json(state.to_json())
        return
    columns, rows = results_table(state.runs)
    at = columns.index("status") + 1
    columns[at:at] = ["hosts", "attempts", *(["now"] if state.progress else [])]
    for record, row in zip(state.runs, rows, strict=True):
        now = [_now(state, record.id)] if state.progress else []
        row[at:at] = [fold(record.hosts), len(record.attempts), *now]
    print_runs(state.runs, columns, rows)
    failed = [record for record in state.runs if record.failure]
    lines = [f"\n{record.run.label}: {record.failure}" for record in failed[:_MOST_FAILURES]]
    lines += [f"\n{state.stacks}"] if state.stacks else []
    lines += ["", *warning_lines(state.runs), state.summary, state.detail]
    lines += [f"From any machine, it is {state.remote}"] if state.remote and state.live else []
    click.echo(printable("\n".join(lines)))


def _now(state: State, run: str) -> str:
    if not (latest := state.progress.get(run)):
        return ""
    step = f"{latest.step}/{latest.total}" if latest.total else latest.step
    figures = {"step": step, "loss": latest.loss, "size_bytes": latest.size_bytes}
    return " ".join(f"{name}={format_cell(v)}" for name, v in figures.items() if v is not None)
