"""What is printed when an experiment has ended."""

from __future__ import annotations

import click

from muster.app.result import Result
from muster.cli.views.output import one_line, print_json, print_table, short_path
from muster.cli.views.runtable import print_runs, warning_lines
from muster.results.compare.checks import OF_THE_REFERENCE
from muster.results.points import headline, means_table
from muster.results.tables import results_table
from muster.results.verdict import summary

_MOST_MISSES = 50
_GO_ON = "The same command goes on from here."
_AFTER_FRESH = (
    "Without --fresh, the same command goes on from here, and reuses any earlier result that has "
    "not yet moved to superseded/."
)


def show(result: Result, as_json: bool, fresh: bool = False) -> None:
    if as_json:
        print_json(result.to_json())
    elif result.runs:
        metrics = headline(result.runs, (check.metric for check in result.checks))
        print_runs(result.runs, *results_table(result.runs, metrics))
        click.echo()
        if means := means_table(result.runs, metrics):
            click.echo("Over the repeats, the mean ± its 95% confidence interval:")
            print_table(*means)
            click.echo()
    lines = warning_lines(result.runs)
    checked = dict.fromkeys(warning for check in result.checks for warning in check.warnings)
    lines += [one_line(f"Warning: {w}") for w in checked if w.startswith(OF_THE_REFERENCE)]
    for line in lines:
        click.echo(line, err=as_json)
    if result.exit_status == 130:
        click.echo(f"Interrupted. {_AFTER_FRESH if fresh else _GO_ON}", err=True)
    else:
        misses = [check for check in result.checks if not check.passed]
        for check in misses[:_MOST_MISSES]:
            click.echo(f"Miss: {one_line(str(check))}", err=as_json)
    if result.runs:
        click.echo(summary(result.runs, result.checks), err=as_json)
        click.echo(f"Results: {short_path(result.results_csv)}", err=as_json)
        click.echo(f"Report:  {short_path(result.report)}", err=as_json)
