"""`muster net`."""

from __future__ import annotations

import click

from muster.cli.groups import LazyGroup


@click.group("net", cls=LazyGroup, package=__name__, short_help="Network settings and links.")
def command() -> None:
    """Find the network settings for each host, and measure the links between the hosts."""
