"""Lines of progress and of trouble, on standard error."""

from __future__ import annotations

from collections.abc import Mapping

import click

from muster.core.errors import HostError
from muster.core.hostlist import by_value, fold
from muster.core.observer import Observer
from muster.core.text import printable


class Notes(Observer):
    def note(self, message: str) -> None:
        note(message)


def note(message: str) -> None:
    click.echo(printable(message), err=True)


def note_errors(results: Mapping[str, object]) -> bool:
    """Show the HostErrors among `results`, equal ones together. True if there are any."""
    errors = ((name, one) for name, one in results.items() if isinstance(one, HostError))
    alike = by_value((name, error.account) for name, error in errors)
    for trouble, names in alike.items():
        note(f"muster: {fold(names)} {trouble}")
    return bool(alike)
