"""Options that several commands share."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from muster.core.durations import parse_duration

if TYPE_CHECKING:
    from muster.api.hosts import Hosts
    from muster.core.observer import Observer

F = TypeVar("F", bound=Callable[..., Any])

PATH = click.Path(path_type=Path, readable=False)


def duration(context: click.Context, option: click.Parameter, text: str | None) -> float | None:
    """The callback of an option that takes a length of time. Gives seconds."""
    try:
        return None if text is None else parse_duration(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")


def _joined(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> str | None:
    return ",".join(values) if values else None


def names(
    context: click.Context, option: click.Parameter, texts: tuple[str, ...]
) -> tuple[str, ...]:
    """The callback of an option that takes `A,B`, and may be given several times."""
    return tuple(name.strip() for text in texts for name in text.split(",") if name.strip())


def host_options(function: F) -> F:
    """Adds the arguments `hosts`, `hostfile`, `cluster` and `exclude`."""
    many: dict[str, Any] = {"multiple": True, "callback": _joined, "metavar": "HOSTS"}
    options = (
        click.option("-w", "--hosts", help="Hosts, as in 'gpu[01-08],192.0.2.12'.", **many),
        click.option(
            "--hostfile", type=PATH, metavar="FILE", help="A file with a host on each line."
        ),
        click.option("-c", "--cluster", type=PATH, metavar="FILE", help="A cluster file."),
        click.option("-x", "--exclude", help="Hosts to leave out.", **many),
    )
    for option in reversed(options):
        function = option(function)
    return function


def hosts_from(
    flags: dict[str, Any], changes: bool = False, observer: Observer | None = None
) -> Hosts:
    """Takes the arguments of `host_options` out of `flags`."""
    from muster.api.hosts import Hosts
    from muster.cli.views.notes import Notes

    where: Any = {name: flags.pop(name) for name in ("hosts", "hostfile", "cluster", "exclude")}
    return Hosts(where | {"observer": observer or Notes()}, changes)
