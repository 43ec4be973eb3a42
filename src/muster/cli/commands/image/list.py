"""`muster image list`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import click

from muster.cli.options import host_options, hosts_from, json_option
from muster.cli.views.notes import note_errors
from muster.cli.views.output import print_json, print_table
from muster.cli.views.transfers import size_text
from muster.core.hostlist import fold


@click.command("list", short_help="Show the hosts' images, and where a tag differs.")
@click.argument("names", metavar="[TAG|FILE]...", nargs=-1)
@host_options
@json_option
def command(names: tuple[str, ...], as_json: bool, **choice: Any) -> None:
    """Show each tag's id on each host: all tags, or those named.

    With names, the exit status is 1 unless every host has the same image under each.

    \b
    Example:
      muster image list burst:latest -w 'gpu[01-08]'
    """
    from muster.api.images import listing

    hosts = hosts_from(choice)
    entries, errors = listing(hosts, names)
    if as_json:
        print_json({"images": entries, "errors": {host: str(one) for host, one in errors.items()}})
    elif len(errors) < len(hosts.cluster.hosts):
        print_table(["image", "state", "id", "size", "hosts"], _rows(entries))
    note_errors(errors)
    if errors or (names and any(entry["state"] != "same" for entry in entries)):
        sys.exit(1)


def _rows(entries: Sequence[dict[str, Any]]) -> list[list[str]]:
    rows = []
    for entry in entries:
        tag, state = entry["image"], entry["state"]
        for one in entry["ids"]:
            short, size = one["id"].removeprefix("sha256:")[:12], size_text(one["size"])
            shown = "present" if state == "missing" else state
            rows.append([tag, shown, short, size, fold(one["hosts"])])
        if entry["missing"]:
            rows.append([tag, "missing", "-", "-", fold(entry["missing"])])
    return rows
