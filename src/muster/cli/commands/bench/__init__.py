"""`muster bench`."""

from __future__ import annotations

import click

from muster.cli.groups import LazyGroup


@click.group("bench", cls=LazyGroup, package=__name__, short_help="Run a built-in workload.")
def command() -> None:
    """Run a built-in workload on the hosts, with no file to write.

    \b
    Example:
      muster bench collectives -w 'gpu[01-04]'
    """
