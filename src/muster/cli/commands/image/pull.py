"""`muster image pull`."""

from __future__ import annotations

import sys
from typing import Any

import click

from muster.cli.options import host_options, json_option


@click.command("pull", short_help="Pull an image from its registry to every host.")
@click.argument("tag")
@click.option("--once", is_flag=True, help="Pull on the first host only, and pass the image on.")
@click.option("--on", metavar="HOST", help="Pull only there, or on `local`, and pass it on.")
@host_options
@json_option
def command(as_json: bool, **flags: Any) -> None:
    """Pull TAG on every host.

    A host that cannot reach the registry gets a copy from one that can, or from this machine.

    \b
    Example:
      muster image pull registry.example.org/nvidia/pytorch:24.07-py3 --once
    """
    from muster.api.images import pull
    from muster.cli.views.images import watch

    sys.exit(watch(pull, as_json, flags))
