"""What the relay needs to know of the thing that it carries."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from muster.agent.relay_packets import Source
from muster.core.cluster import Network
from muster.fleet.node import Node

Spec = dict[str, Any]


def spec(name: str, **arguments: Any) -> Spec:
    """A Sink or Source for an agent to make. `name` is `module.Class`."""
    return {"class": name, "arguments": arguments}


@dataclass(frozen=True)
class Setting:
    network: Network = field(default_factory=Network)
    note: Callable[[str], None] = lambda message: None
    progress: Callable[[int, int], None] = lambda done, total: None  # in bytes, of one round


@dataclass(frozen=True)
class Remote:
    """A stream that begins on a node."""

    node: Node
    source: Spec


class Cargo(Protocol):
    async def need(self, node: Node, deliveries: int) -> int:
        """About how many bytes the node lacks, after that many whole streams have reached it.
        0 means that it is done. Raises HostError to give the node up."""
        ...

    def sink(self, node: Node) -> Spec: ...

    def source(self, order: Sequence[Node]) -> tuple[Source | Remote, int]:
        """The stream for these nodes, and about how long it is."""
        ...
