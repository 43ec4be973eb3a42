"""A command whose subcommands are the modules of a package, loaded only when they are wanted."""

from __future__ import annotations

import importlib
import os
from typing import Any

import click

from muster.cli.verbose import add_verbose
from muster.core.errors import suggest


class LazyGroup(click.Group):
    """Each module of `package` has a `command`. So does a package in it, for a nested group."""

    def __init__(self, *arguments: Any, package: str, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._package = package
        add_verbose(self)

    def list_commands(self, ctx: click.Context) -> list[str]:
        (folder,) = importlib.import_module(self._package).__path__
        return sorted(name.removesuffix(".py") for name in os.listdir(folder) if name[0].isalpha())

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in (known := self.list_commands(ctx)):
            if ctx.resilient_parsing:
                return None
            ctx.fail(f'there is no command "{cmd_name}". {suggest(cmd_name, known)}')
        command: click.Command = importlib.import_module(f"{self._package}.{cmd_name}").command
        add_verbose(command)
        return command
