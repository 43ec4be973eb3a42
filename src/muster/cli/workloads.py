"""What `muster bench attention` and `muster bench train` share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from muster.cli.options import F
from muster.core.counts import parse_count, parse_length

METHODS = ("burst", "ring", "ulysses", "hybrid")


def _type(parse: Callable[[str], int]) -> Callable[[object], int]:
    def convert(text: object) -> int:
        try:
            return parse(str(text))
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return convert


count, length = _type(parse_count), _type(parse_length)


def several(one: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    """The type of an option whose values have commas between them. Each gives a run."""
    return lambda text: list(dict.fromkeys(one(part.strip()) for part in text.split(",")))


def workload_options(function: F) -> F:
    """Adds the arguments `dtype`, `device` and `extra`."""
    options = (
        click.option("--dtype", type=click.Choice(["bf16", "fp32"]), help="[default: by device]"),
        click.option(
            "--device", type=click.Choice(["cpu", "cuda", "hpu"]), help="[default: detected]"
        ),
        click.argument("extra", nargs=-1, metavar="[-- WORKLOAD FLAGS]"),
    )
    for option in reversed(options):
        function = option(function)
    return function
