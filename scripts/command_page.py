"""Prints docs/commands.md from the commands' own help, so that the two cannot differ."""

from collections.abc import Iterator

import click

from muster.cli.main import main

HEAD = """# Commands

This is each command's `--help`. `python scripts/command_page.py >docs/commands.md` writes it.
"""


def commands(group: click.Group, above: click.Context) -> Iterator[click.Context]:
    for name in group.list_commands(above):
        command = group.get_command(above, name)
        if command and not command.hidden:
            context = click.Context(command, above, name)
            yield from commands(command, context) if isinstance(command, click.Group) else [context]


def all_commands() -> list[click.Context]:
    return list(commands(main, click.Context(main, info_name="muster", terminal_width=100)))


def page() -> str:
    sections = (f"## {c.command_path}\n\n```\n{c.get_help()}\n```\n" for c in all_commands())
    return "\n".join([HEAD, *sections])


if __name__ == "__main__":
    print(page(), end="")
