"""`muster sync`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from muster.cli.hosts import load_plain_hosts, note, on_fleet
from muster.cli.options import host_options, json_option
from muster.cli.views.transfers import finalize, node_path, size_text, transfer_view
from muster.core.errors import InputError
from muster.core.text import count

if TYPE_CHECKING:
    from muster.transfer.files.diff import Synced
    from muster.transfer.files.listing import Listing

_SHOWN = 5


@click.command("sync", short_help="Copy a file or folder to every host.")
@click.argument("src")
@click.argument("dest", required=False)
@click.option("--delete", is_flag=True, help="Delete what only DEST has, but never results.")
@click.option("--dry-run", is_flag=True, help="Show what would change, and change nothing.")
@click.option("--checksum", is_flag=True, help="Read files even where size and time agree.")
@click.option("--all", "everything", is_flag=True, help="Also what git ignores, .git and results.")
@click.option("--skip", metavar="PATTERN", multiple=True, help="Leave out, as .gitignore would.")
@click.option("--force", is_flag=True, help="Change a folder even if a job is running in it.")
@host_options
@json_option
def command(
    src: str,
    dest: str | None,
    delete: bool,
    dry_run: bool,
    checksum: bool,
    everything: bool,
    skip: tuple[str, ...],
    force: bool,
    as_json: bool,
    **choice: Any,
) -> None:
    """Make DEST on every host a copy of the file or folder SRC.

    DEST is SRC's own path by default. Only what has changed travels, and the hosts pass it on to
    each other. Of a folder of code, what git ignores and Muster's results stay behind.

    \b
    Examples:
      muster sync . -w 'gpu[01-08]'
      muster sync /data/pile '~/pile' --delete
    """
    from muster.transfer.files.copy import copy_to_fleet
    from muster.transfer.files.diff import Options
    from muster.transfer.files.listing import check_source, list_source

    if not src:
        raise InputError("the source is empty. Name a file or a folder.")
    source = Path(os.path.abspath(os.path.expanduser(src)))
    check_source(source)
    target = str(source) if dest is None else node_path(dest)
    cluster = load_plain_hosts(**choice)
    options = Options(delete, checksum, dry_run, force, storage=cluster.storage)

    def listing() -> Listing:
        found = list_source(source, everything, skip)
        _name("Left out", found.left_out, " --all copies everything." * (not skip))
        _name("Not copied, being sockets, pipes or devices", found.special)
        return found

    with transfer_view(cluster) as setting:
        outcomes = on_fleet(
            cluster, lambda fleet: copy_to_fleet(fleet, listing, target, options, setting)
        )
    heading = {"source": str(source), "dest": target, "dry_run": dry_run}
    finalize(cluster, outcomes, as_json, lambda s: _text(s, target, dry_run), _fields, **heading)


def _name(what: str, paths: list[str], advice: str = "") -> None:
    if paths:
        note(f"{what}: {_some(sorted(paths, key=lambda path: path.count('/')))}.{advice}")


def _some(paths: list[str] | tuple[str, ...]) -> str:
    more = len(paths) - _SHOWN
    return ", ".join(paths[:_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def _text(synced: Synced, dest: str, dry_run: bool) -> str:
    if synced.is_source:
        return f"{dest} is the source itself, on a shared file system, so nothing is copied"
    would = "would be " * dry_run
    parts = []
    if synced.files:
        parts.append(f"{count(synced.files, 'file')} ({size_text(synced.bytes)}) {would}sent")
    if synced.other:
        parts.append(f"{count(synced.other, 'small change')} {would}made (folders, links, modes)")
    if synced.deleted:
        parts.append(f"{len(synced.deleted):,} {would}deleted ({_some(synced.deleted)})")
    if synced.kept:
        parts.append(f"{len(synced.kept):,} kept as results or storage ({_some(synced.kept)})")
    if synced.through:
        return f"{dest} is shared with {synced.through}, so it is copied once"
    return f"{dest}: {', '.join(parts)}" if parts else f"{dest} is up to date"


def _fields(synced: Synced) -> dict[str, Any]:
    own = not synced.through
    return {
        "status": "changed" if synced.changed else "unchanged",
        "files": synced.files * own,
        "bytes": synced.bytes * own,
        "deleted": list(synced.deleted),
        "kept": list(synced.kept),
        "shared_with": "source" if synced.is_source else synced.through,
    }
