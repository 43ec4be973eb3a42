"""`muster image build`."""

from __future__ import annotations

import sys
from typing import Any

import click

from muster.cli.options import PATH, host_options, json_option


@click.command("build", short_help="Build an image once, and copy it to every host.")
@click.argument("folder", metavar="DIR", type=PATH)
@click.option("-t", "--tag", required=True, metavar="TAG", help="The image's name.")
@click.option("-f", "--file", type=PATH, metavar="FILE", help="[default: DIR/Dockerfile]")
@click.option(
    "--build-arg",
    metavar="NAME[=VALUE]",
    multiple=True,
    help="A build argument. Without a value, that of this variable here.",
)
@click.option(
    "--secret",
    metavar="NAME",
    multiple=True,
    help="A variable here, for RUN --mount=type=secret,id=NAME. It stays out of the image.",
)
@click.option(
    "--on",
    metavar="HOST",
    help="Where to build.  [default: this machine if it has an engine, else the first host]",
)
@click.option("--network", default="host", show_default=True, help="The network for RUN steps.")
@click.option("--target", metavar="STAGE", help="The stage to build.")
@click.option("--no-cache", is_flag=True, help="Run every step again.")
@host_options
@json_option
def command(as_json: bool, **flags: Any) -> None:
    """Build the image in DIR on one machine, and copy it to every host.

    \b
    Example:
      muster image build . -t burst:latest --build-arg BASE=pytorch:24.07 --on gpu01
    """
    from muster.api.images import build
    from muster.cli.views.images import watch

    sys.exit(watch(build, as_json, flags))
