"""A shell on a node that only an agent reaches, as in a Slurm allocation."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Awaitable

from muster.agent import events, shell
from muster.core.errors import HostError
from muster.fleet.node import Node
from muster.provision.shell.session import Sink


class AgentShell:
    """A Link to `agent.shell`."""

    errors = b""

    def __init__(self, node: Node, on_output: Sink, on_errors: Sink) -> None:
        self._node = node
        self._sinks = on_output, on_errors
        self._name = os.urandom(6).hex()
        self._calls: list[asyncio.Future[object]] = []
        node.subscribe(events.ProgramOutput, self._hear)

    def write(self, data: bytes) -> None:
        """The first write starts the shell."""
        node, name = self._node, self._name
        call = (
            node.call(shell.write, name, data)
            if self._calls
            else node.call(shell.start, name, os.getcwd(), data)
        )
        self._calls.append(asyncio.ensure_future(self._call(call)))

    async def finish(self, patience: float) -> int:
        closing = asyncio.ensure_future(self._call(self._node.call(shell.close, self._name)))
        await asyncio.wait([closing, *self._calls], timeout=patience)
        status = self._calls[0].result() if self._calls[0].done() else None
        for call in (closing, *self._calls):
            call.cancel()
        return status if isinstance(status, int) else 255

    async def _call(self, call: Awaitable[object]) -> object:
        with contextlib.suppress(HostError):  # the end of the output tells of it
            return await call
        self._sinks[0](b"")
        return None

    def _hear(self, event: events.ProgramOutput) -> None:
        if event.key == self._name:
            self._sinks[event.stream](event.data)
