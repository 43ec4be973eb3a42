"""What `muster bench attention` and `muster bench train` share."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import click

from muster.cli.benches import shell_words, workload_program
from muster.cli.options import F

METHODS = ("burst", "ring", "ulysses", "hybrid")


def count(text: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,8}", str(text)):
        raise click.BadParameter(f'"{text}" is not a whole number from 1 to 999999999.')
    return int(text)


def several(one: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    """The type of an option whose values have commas between them. Each gives a run."""
    return lambda text: list(dict.fromkeys(one(part.strip()) for part in text.split(",")))


def length(text: str) -> int:
    """K and M are powers of two, as in `128K tokens of context`."""
    if not (match := re.fullmatch(r"([1-9][0-9]{0,8})([km]?)", str(text).lower())):
        raise click.BadParameter(f'"{text}" is not a length. Write 4096, 128K or 1M.')
    return int(match[1]) << {"": 0, "k": 10, "m": 20}[match[2]]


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


def workload_keys(module: str, settings: Mapping[str, Any], extra: Iterable[str]) -> dict[str, Any]:
    """An experiment that gives each setting to the workload as a flag. A list is an axis, and
    None is left out."""
    given = {name: value for name, value in settings.items() if value is not None}
    words = [workload_program(module)]
    for name, value in given.items():
        text = f"{{{{ {name} }}}}" if isinstance(value, list) else shell_words([value])
        words.append(f"--{name.replace('_', '-')} {text}")
    keys: dict[str, Any] = {"run": " ".join([*words, shell_words(extra)]).rstrip()}
    if axes := {name: value for name, value in given.items() if isinstance(value, list)}:
        keys["sweep"] = axes
    return keys
