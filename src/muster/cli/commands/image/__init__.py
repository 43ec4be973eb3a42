"""`muster image`."""

from __future__ import annotations

import click

from muster.cli.groups import LazyGroup


@click.group("image", cls=LazyGroup, package=__name__, short_help="The same image on every host.")
def command() -> None:
    """Build, pull or copy a container image, so that every host has the same one.

    \b
    Example:
      muster image build . -t burst:latest -w 'gpu[01-08]'
    """
