"""The `muster` command."""

from __future__ import annotations

import signal
import sys
from typing import Any

import click

from muster.cli.groups import LazyGroup
from muster.cli.verbose import trace_end
from muster.core.collector import collect_less
from muster.core.errors import MusterError
from muster.core.version import VERSION


class _Main(LazyGroup):
    def invoke(self, ctx: click.Context) -> Any:
        _prepare_process()
        try:
            try:
                return super().invoke(ctx)
            except BaseException as error:
                trace_end(ctx, error)
                raise
        except MusterError as error:
            from muster.core.text import printable

            click.echo(f"muster: {printable(str(error))}", err=True)
            ctx.exit(error.exit_status)
        except KeyboardInterrupt:
            ctx.exit(130)


def _prepare_process() -> None:
    collect_less()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")


@click.group(
    cls=_Main,
    package="muster.cli.commands",
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(VERSION, prog_name="muster")
def main() -> None:
    """From a list of machines to a reproduced multi-node training result.

    \b
    Example:
      muster init -w 'gpu[01-08]'
      muster check
      muster run experiment.yaml
    """
