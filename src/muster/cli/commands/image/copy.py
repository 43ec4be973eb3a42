"""`muster image copy`."""

from __future__ import annotations

import sys
from typing import Any

import click

from muster.cli.options import host_options, json_option


@click.command("copy", short_help="Copy an image, an archive or a .sif file to every host.")
@click.argument("name", metavar="TAG|FILE")
@click.argument("dest", required=False)
@click.option(
    "--from",
    "origin",
    metavar="HOST",
    help="The host that has it, `local`, or an archive.  [default: this machine, else any host]",
)
@host_options
@json_option
def command(as_json: bool, **flags: Any) -> None:
    """Give every host the image TAG, or the one in FILE. Hosts that have it get nothing.

    FILE is what `docker save` wrote, or a .sif or .sqsh file, which goes to DEST (by default its
    own path).

    \b
    Examples:
      muster image copy burst:latest --from gpu01
      muster image copy burst.tar.gz
      muster image copy burst.sif '~/images/'
    """
    from muster.api.images import copy
    from muster.cli.views.images import watch

    sys.exit(watch(copy, as_json, flags))
