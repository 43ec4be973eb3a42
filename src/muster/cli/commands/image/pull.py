"""`muster image pull`."""

from __future__ import annotations

from typing import Any

import click

from muster.cli.images import Hosts, ImageDistribution, spread_image
from muster.cli.options import host_options, json_option


@click.command("pull", short_help="Pull an image from its registry to every host.")
@click.argument("tag")
@click.option("--once", is_flag=True, help="Pull on the first host only, and pass the image on.")
@click.option("--on", metavar="HOST", help="Pull only there, or on `local`, and pass it on.")
@host_options
@json_option
def command(tag: str, once: bool, on: str | None, as_json: bool, **choice: Any) -> None:
    """Pull TAG on every host.

    A host that cannot reach the registry gets a copy from one that can, or from this machine.

    \b
    Example:
      muster image pull registry.example.org/nvidia/pytorch:24.07-py3 --once
    """
    from muster.transfer.images.engine import full_tag

    tag, hosts = full_tag(tag), Hosts(choice)
    puller = hosts.one(on) if on else None

    async def work(on_hosts: ImageDistribution) -> None:
        if puller:
            await on_hosts.spread.pull_on(tag, await on_hosts.engine_on(puller))
        else:
            await on_hosts.spread.pull(tag, once)

    spread_image(hosts, tag, as_json, work)
