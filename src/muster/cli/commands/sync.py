"""`muster sync`."""

from __future__ import annotations

import sys
from typing import Any

import click

from muster.cli.options import host_options, json_option


@click.command("sync", short_help="Copy a file or folder to every host.")
@click.argument("src")
@click.argument("dest", required=False)
@click.option("--delete", is_flag=True, help="Delete what only DEST has, but never results.")
@click.option("--dry-run", is_flag=True, help="Show what would change, and change nothing.")
@click.option("--checksum", is_flag=True, help="Read files even where size and time agree.")
@click.option("--all", is_flag=True, help="Also what git ignores, .git and results.")
@click.option("--skip", metavar="PATTERN", multiple=True, help="Leave out, as .gitignore would.")
@click.option("--force", is_flag=True, help="Change a folder even if a job is running in it.")
@host_options
@json_option
def command(as_json: bool, **flags: Any) -> None:
    """Make DEST on every host a copy of the file or folder SRC.

    DEST is SRC's own path by default. Only what has changed travels, and the hosts pass it on to
    each other. Of a folder of code, what git ignores and Muster's results stay behind.

    \b
    Examples:
      muster sync . -w 'gpu[01-08]'
      muster sync /data/pile '~/pile' --delete
    """
    from muster.api.files import sync
    from muster.cli.views import synced
    from muster.cli.views.transfers import transfer_view

    with transfer_view() as view:
        result = sync(observer=view, **flags)
    synced.show(result, as_json)
    sys.exit(result.exit_status)
