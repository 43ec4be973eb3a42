"""`muster image list`."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from muster.cli.hosts import note_errors, on_fleet
from muster.cli.images import Hosts
from muster.cli.options import host_options, json_option
from muster.cli.views.output import print_json, print_table
from muster.cli.views.transfers import node_path, size_text
from muster.core.container import IMAGE_FILES
from muster.core.errors import HostError
from muster.core.hostlist import fold

if TYPE_CHECKING:
    from muster.fleet.fleet import Fleet
    from muster.fleet.node import Node
    from muster.transfer.images.engine import Image

_Found = dict[str, "Image | None"]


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
    from muster.fleet.fleet import fan_out
    from muster.transfer.images.engine import find_engine, full_tag
    from muster.transfer.images.files import file_images

    files = [node_path(name) for name in names if name.endswith(IMAGE_FILES)]
    tags = [full_tag(name) for name in names if not name.endswith(IMAGE_FILES)]
    hosts = Hosts(choice, changes=False)
    prelude = hosts.prelude

    async def tagged(node: Node) -> _Found:
        if files and not tags:
            return {}
        engine = await find_engine(node, prelude)
        return {tag: await engine.image(tag) for tag in tags} if tags else {**await engine.tags()}

    async def look(fleet: Fleet) -> tuple[dict[str, _Found], list[HostError]]:
        nodes, errors = await fleet.connect_all()
        found = dict(zip((n.name for n in nodes), await fan_out(map(tagged, nodes)), strict=True))
        for path in files:
            for host, image in (await file_images(nodes, path)).items():
                if isinstance(image, HostError):
                    found[host] = image
                elif isinstance(images := found[host], dict):
                    images[path] = image
        errors += [error for error in found.values() if isinstance(error, HostError)]
        return {host: images for host, images in found.items() if isinstance(images, dict)}, errors

    found, errors = on_fleet(hosts.cluster, look)
    entries = [_entry(tag, found) for tag in sorted({t for one in found.values() for t in one})]
    if as_json:
        print_json({"images": entries, "errors": {error.host: str(error) for error in errors}})
    elif found:
        print_table(["image", "state", "id", "size", "hosts"], _rows(entries))
    note_errors({error.host: error for error in errors})
    if errors or (names and any(entry["state"] != "same" for entry in entries)):
        sys.exit(1)


def _entry(tag: str, found: Mapping[str, _Found]) -> dict[str, Any]:
    from muster.transfer.images.engine import group_by_image

    images = {host: images.get(tag) for host, images in found.items()}
    groups, missing = group_by_image(images), [host for host in images if not images[host]]
    return {
        "image": tag,
        "state": "differs" if len(groups) > 1 else "missing" if missing else "same",
        "ids": [{"id": image.id, "size": image.size, "hosts": hosts} for image, hosts in groups],
        "missing": missing,
    }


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
