"""A shell on a node that only an agent reaches, as in a Slurm allocation."""

from __future__ import annotations

import asyncio
import contextlib
import os

from muster.agent import wire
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
        node.on_event = self._hear

    def write(self, data: bytes) -> None:
        """The first write starts the shell."""
        function = "shell.write" if self._calls else "shell.start"
        where = {} if self._calls else {"cwd": os.getcwd()}
        self._calls.append(asyncio.ensure_future(self._call(function, data, **where)))

    async def finish(self, patience: float) -> int:
        closing = asyncio.ensure_future(self._call("shell.close", None))
        await asyncio.wait([closing, *self._calls], timeout=patience)
        status = self._calls[0].result() if self._calls[0].done() else None
        for call in (closing, *self._calls):
            call.cancel()
        return status if isinstance(status, int) else 255

    async def _call(self, function: str, data: bytes | None, **arguments: str) -> object:
        with contextlib.suppress(HostError):  # the end of the output tells of it
            return await self._node.call(function, data, name=self._name, **arguments)
        self._sinks[0](b"")
        return None

    def _hear(self, header: wire.Header, payload: bytes) -> None:
        if header["event"] == "shell" and header["shell"] == self._name:
            self._sinks[header["stream"]](payload)
