"""Asking for a password, and for a yes."""

from __future__ import annotations

import asyncio
import os
import sys
import termios

import click

from muster.core.errors import InputError, MusterError
from muster.hosts.passwords import Ask

_PIPE_PATIENCE = 2.0  # an input that is open but has nothing to give must not hold us for ever
_one_question = asyncio.Lock()


def password_asker() -> Ask:
    """Takes $MUSTER_PASSWORD, else a line piped to standard input, else asks at the terminal."""
    given = os.environ.pop("MUSTER_PASSWORD", None)  # no child is to inherit it

    async def ask(prompt: str) -> str | None:
        if given:
            return given
        async with _one_question:
            if not (sys.stdin and sys.stdin.isatty()) and (piped := await _piped_line()):
                return piped
            return await _typed_line(prompt) or None

    return ask


async def confirm(question: str) -> None:
    """Return if the answer is yes."""
    terminal = bool(sys.stdin and sys.stdin.isatty())
    async with _one_question:
        click.echo(f"{question} [y/N] ", err=True, nl=False)
        answer = await (_line(sys.stdin.fileno()) if terminal else _piped_line())
    if not (answer or terminal):
        click.echo(err=True)
        raise InputError("there is nobody to ask, so nothing was changed. Add --yes to go ahead.")
    if answer.strip().lower() not in ("y", "yes"):
        raise MusterError("nothing was changed.")


async def _piped_line() -> str:
    if not sys.stdin:
        return ""
    try:
        return await asyncio.wait_for(_line(sys.stdin.fileno()), _PIPE_PATIENCE)
    except (asyncio.TimeoutError, OSError):
        return ""


async def _typed_line(prompt: str) -> str:
    """As getpass, which would stop the event loop and with it the agents' leases."""
    try:
        terminal = os.open("/dev/tty", os.O_RDWR | os.O_NOCTTY)
    except OSError:
        if not (sys.stdin and sys.stdin.isatty()):
            return ""
        terminal = os.dup(sys.stdin.fileno())
    before, hidden = termios.tcgetattr(terminal), termios.tcgetattr(terminal)
    hidden[3] &= ~termios.ECHO
    termios.tcsetattr(terminal, termios.TCSADRAIN, hidden)
    try:
        os.write(terminal, prompt.encode())
        return await _line(terminal)
    finally:
        termios.tcsetattr(terminal, termios.TCSADRAIN, before)
        os.write(terminal, b"\n")
        os.close(terminal)


async def _line(source: int) -> str:
    loop, line = asyncio.get_running_loop(), b""
    while True:
        ready = asyncio.Event()
        try:
            loop.add_reader(source, ready.set)
        except PermissionError:  # a plain file, which is always ready
            pass
        else:
            try:
                await ready.wait()
            finally:
                loop.remove_reader(source)
        if (byte := os.read(source, 1)) in (b"", b"\n"):
            return os.fsdecode(line.removesuffix(b"\r"))
        line += byte
