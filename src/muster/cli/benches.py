"""What the `bench` commands share: their options, and showing a run."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import click

from muster.cli.options import PATH, F, host_options, json_option

if TYPE_CHECKING:
    from muster.app.result import Result


def bench_options(function: F) -> F:
    """Adds the arguments that `run_bench` takes in `flags`."""
    count = click.IntRange(min=1)
    options = (
        click.option("--nodes", type=count, metavar="N", help="[default: all hosts; 1 on Slurm]"),
        click.option(
            "--ranks-per-node", type=count, metavar="N", help="[default: one per accelerator]"
        ),
        click.option("--repeat", type=count, metavar="N", help="Run everything N times."),
        click.option(
            "--env", metavar="NAME=VALUE", multiple=True, help="Set a variable for the ranks."
        ),
        click.option(
            "--set",
            metavar="KEY=VALUE",
            multiple=True,
            help="Set a key of the experiment, as in .timeout=10m or .container.image=TAG.",
        ),
        click.option(
            "--out",
            type=PATH,
            metavar="DIR",
            help="The results folder.  [default: results/bench-NAME]",
        ),
        click.option("--dry-run", is_flag=True, help="Show each node's command, and stop."),
        host_options,
        json_option,
    )
    for option in reversed(options):
        function = option(function)
    return function


def run_bench(
    name: str,
    keys: Mapping[str, Any],
    flags: dict[str, Any],
    details: Callable[[Result], None] | None = None,
) -> None:
    """Exit with the run's status. `details` prints more tables before the usual one."""
    from muster.api.bench.experiment import Bench
    from muster.api.experiments import Interrupted
    from muster.cli.views import previews, summary
    from muster.cli.views.progress import progress_view

    dry_run, as_json = flags.pop("dry_run"), flags.pop("as_json")
    bench = Bench(name, keys, **flags)
    if dry_run:
        with progress_view(live=False) as view:
            planned = bench.dry_run(view)
        previews.show(planned, as_json)
        return
    try:
        with progress_view() as view:
            result = bench.run(view)
    except Interrupted as interrupt:
        result = interrupt.result
    if details and not as_json:
        details(result)
    summary.show(result, as_json)
    sys.exit(result.exit_status)
