"""`muster image copy`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import click

from muster.cli.hosts import on_fleet
from muster.cli.images import Hosts, ImageDistribution, report, spread_image
from muster.cli.options import host_options, json_option
from muster.cli.views.transfers import node_path, transfer_view
from muster.core.container import IMAGE_FILES
from muster.core.errors import InputError

_ARCHIVES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".tar.zst")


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
def command(name: str, dest: str | None, origin: str | None, as_json: bool, **choice: Any) -> None:
    """Give every host the image TAG, or the one in FILE. Hosts that have it get nothing.

    FILE is what `docker save` wrote, or a .sif or .sqsh file, which goes to DEST (by default its
    own path).

    \b
    Examples:
      muster image copy burst:latest --from gpu01
      muster image copy burst.tar.gz
      muster image copy burst.sif '~/images/'
    """
    from muster.transfer.images.archive import Archive
    from muster.transfer.images.engine import full_tag

    if origin and (_is_archive(name) or name.endswith(IMAGE_FILES)):
        raise InputError("a file is copied from this machine. Leave out --from.")
    if name.endswith(IMAGE_FILES):
        _copy_file(Path(os.path.abspath(os.path.expanduser(name))), dest, as_json, choice)
        return
    if dest:
        raise InputError(f'"{dest}": only a .sif or .sqsh file has a DEST. Name hosts with -w.')
    archive = host = None
    if _is_archive(name):
        archive = Archive(Path(name).expanduser())
        name = ", ".join(archive.images)
    else:
        name = full_tag(name)
    if origin and _is_archive(origin):
        archive = Archive(Path(origin).expanduser())
        if name.removeprefix("localhost/") not in archive.images:
            raise InputError(f"{origin} holds {', '.join(archive.images)}, and not {name}.")
    hosts = Hosts(choice)
    if origin and not archive:
        host = hosts.one(origin)

    async def work(on_hosts: ImageDistribution) -> None:
        if archive:
            await on_hosts.spread.load(archive)
        elif host:
            await on_hosts.spread.copy(name, await on_hosts.engine_on(host))
        else:
            await on_hosts.spread.copy_from_any(name)

    spread_image(hosts, name, as_json, work)


def _is_archive(name: str) -> bool:
    """A file that only happens to be called like a tag is none, unless it is written as a path."""
    return name.endswith(_ARCHIVES) or name.startswith(("/", "./", "../", "~/"))


def _copy_file(source: Path, dest: str | None, as_json: bool, choice: dict[str, Any]) -> None:
    from muster.transfer.files.listing import check_source
    from muster.transfer.images.files import copy_file_to_fleet

    check_source(source)
    target = node_path(dest) if dest else str(source)
    if not target.endswith(IMAGE_FILES):
        target = f"{target.removesuffix('/')}/{source.name}"
    hosts = Hosts(choice)

    with transfer_view(hosts.cluster) as setting:
        outcomes = on_fleet(hosts.cluster, lambda f: copy_file_to_fleet(f, source, target, setting))
    report(hosts, target, outcomes, as_json)
