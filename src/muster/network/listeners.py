"""A listener on each node for a moment, to learn who can connect to whom."""

from __future__ import annotations

import contextlib
import os
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from muster.agent.probes import net
from muster.fleet.fleet import fan_out, on_all
from muster.fleet.node import Node

_PROBE_TIMEOUT = 5.0
# For each address that was tried: its `source` and `peer` addresses, or its `error`.
Probe = dict[str, dict[str, str]]


@dataclass(frozen=True)
class Listener:
    token: str
    port: int  # any free one, as NCCL's and Gloo's are

    async def reached_from(self, node: Node, targets: Sequence[str]) -> Probe:
        return await node.call(net.reach, list(targets), self.port, self.token, _PROBE_TIMEOUT)


@contextlib.asynccontextmanager
async def listening(nodes: Sequence[Node]) -> AsyncIterator[list[Listener]]:
    """Each says its token to whoever connects."""
    tokens = {node: os.urandom(12).hex() for node in nodes}
    try:
        ports = await on_all(n.call(net.listen, token=tokens[n]) for n in nodes)
        yield [Listener(tokens[node], port) for node, port in zip(nodes, ports, strict=True)]
    finally:
        await fan_out(node.call(net.stop_listening, token=tokens[node]) for node in nodes)
