"""What the commands that copy to hosts show: a progress bar, and each host's outcome."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import click

from muster.cli.hosts import note, note_errors
from muster.cli.views.output import print_json
from muster.core.errors import HostError, InputError
from muster.core.hostlist import by_value, fold
from muster.core.nodes import is_at_home, normal_path
from muster.core.text import printable

if TYPE_CHECKING:
    from rich.progress import Progress

    from muster.core.cluster import Cluster
    from muster.transfer.relay.payload import TransferContext

T = TypeVar("T")

_LINE_EVERY = 5.0
_WIDTH = 20


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.2f} TB"


@contextlib.contextmanager
def transfer_view(cluster: Cluster) -> Iterator[TransferContext]:
    """A bar that is redrawn in a terminal, and is a line every few seconds anywhere else."""
    from muster.transfer.relay.payload import TransferContext

    view = _Bar() if sys.stderr.isatty() else _Lines()
    try:
        yield TransferContext(cluster.network, view.note, view.advance)
    finally:
        view.close()


class _Lines:
    def __init__(self) -> None:
        self._shown = time.monotonic()

    def note(self, message: str) -> None:
        note(message)

    def advance(self, done: int, total: int) -> None:
        if time.monotonic() - self._shown >= _LINE_EVERY:
            self._shown, share = time.monotonic(), done / max(total, 1)
            bar = "#" * round(share * _WIDTH)
            note(f"[{bar:-<{_WIDTH}}] {share:4.0%}  {size_text(done)} of {size_text(total)}")

    def close(self) -> None:
        """There is nothing to take off the screen."""


class _Bar(_Lines):
    """It appears with the first byte, so a command with nothing to send never loads rich."""

    def __init__(self) -> None:
        self._bar: Progress | None = None

    def note(self, message: str) -> None:
        self.close()
        note(message)

    def advance(self, done: int, total: int) -> None:
        if not self._bar:
            from rich import progress
            from rich.console import Console

            self._bar = progress.Progress(
                progress.BarColumn(),
                progress.TaskProgressColumn(),
                progress.DownloadColumn(),
                progress.TransferSpeedColumn(),
                progress.TimeRemainingColumn(),
                console=Console(stderr=True),
                transient=True,
            )
            self._bar.add_task("", completed=done, total=total)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=done, total=total)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None


def finalize(
    cluster: Cluster,
    outcomes: Mapping[str, T | HostError],
    as_json: bool,
    text: Callable[[T], str] | None,
    fields: Callable[[T], dict[str, Any]],
    **heading: Any,
) -> None:
    """Print each host's outcome, equal ones together, and exit with 1 if a host has failed."""
    ordered = {host.name: outcomes[host.name] for host in cluster.hosts}
    if as_json:
        hosts = {
            name: {"status": "failed", "error": str(outcome)}
            if isinstance(outcome, HostError)
            else {**fields(outcome), "error": None}
            for name, outcome in ordered.items()
        }
        print_json({**heading, "hosts": hosts})
    elif text:
        said = ((n, text(o)) for n, o in ordered.items() if not isinstance(o, HostError))
        for hosts_text, line in _folded(said):
            click.echo(printable(f"{hosts_text}: {line}"))
    if note_errors(ordered):
        sys.exit(1)


def _folded(lines: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    return [(fold(names), line) for line, names in by_value(lines).items()]


def node_path(text: str) -> str:
    """A destination as typed. `~` is each host's home, and a relative one starts here."""

    if not text or re.match(r"[\w.@\[\],-]+:[/~]", text):
        raise InputError(f'"{text}" is not a path. Write only the path, and name hosts with -w.')
    path = normal_path(text) if is_at_home(text) else os.path.abspath(text)
    return path + "/" * (text.endswith("/") and path != "/")
