"""`muster image build`."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

import click

from muster.cli.images import Hosts, ImageDistribution, spread_image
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
def command(
    folder: Path,
    tag: str,
    file: Path | None,
    build_arg: tuple[str, ...],
    secret: tuple[str, ...],
    on: str | None,
    network: str,
    target: str | None,
    no_cache: bool,
    as_json: bool,
    **choice: Any,
) -> None:
    """Build the image in DIR on one machine, and copy it to every host.

    \b
    Example:
      muster image build . -t burst:latest --build-arg BASE=pytorch:24.07 --on gpu01
    """
    from muster.transfer.images.build import build_image, plan_build
    from muster.transfer.images.engine import Engine, full_tag
    from muster.transfer.images.spread import Placed, own_engine

    flags = [f"--network={network}", *["--no-cache"] * no_cache]
    flags += [f"--target={target}"] if target else []
    recipe = Path(os.path.abspath(file)) if file else None
    build = plan_build(
        Path(os.path.abspath(folder)), recipe, full_tag(tag), build_arg, secret, flags
    )
    hosts = Hosts(choice)
    builder = hosts.one(on) if on else None

    async def work(on_hosts: ImageDistribution) -> None:
        if await on_hosts.spread.pass_on(build.tag):
            return
        async with contextlib.AsyncExitStack() as stack:
            if builder:
                engine = await on_hosts.engine_on(builder)
            else:
                here = await stack.enter_async_context(own_engine())
                first = on_hosts.engines[0]
                engine = here if isinstance(here, Engine) and not first.node.host.local else first
            before = await engine.image(build.tag)
            await build_image(engine, build, on_hosts.setting)
            await on_hosts.spread.copy(build.tag, engine)
        own = on_hosts.spread.outcomes.get(engine.name)
        if isinstance(own, Placed) and not own.image.same_as(before):
            on_hosts.spread.outcomes[engine.name] = Placed(own.image, "built")

    spread_image(hosts, build.tag, as_json, work)
