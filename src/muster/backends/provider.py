"""What a cluster that makes its nodes from an image must tell Muster."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from muster.backends.base import Transport
from muster.core.cluster import Host
from muster.core.container import Container
from muster.core.errors import HostError

if TYPE_CHECKING:
    from muster.fleet.node import Node


@dataclass(frozen=True)
class NodeRequest:
    """The nodes that a Provider is to make."""

    image: Container
    count: int
    name: str = ""  # the experiment's
    avoid: tuple[str, ...] = ()  # the hosts that were blamed for a failure
    idle: bool = False  # they only look at files, so they need no accelerators
    # Also for what is refused only while others use the cluster. The nodes are the same either way.
    wait: bool = field(default=False, compare=False)


class NoRoom(HostError):
    """Not all of the nodes could be made, or none away from the hosts to avoid."""


class Provider(Transport):
    """The Transport of an `on_demand` cluster. It has one set of nodes at a time, and each node
    must end by itself soon after its last agent, or a killed controller would leave it."""

    async def check(self) -> None:
        """Before anything is made. Raises MusterError if the cluster cannot be used."""
        return

    @abstractmethod
    async def provide(
        self, request: NodeRequest, connect: Callable[[Host], Awaitable[Node]]
    ) -> list[Host]:
        """Make the nodes, `connect` to each as it comes up, and return when all have. A host's name
        is that of the machine below it. Raises HostError."""

    @abstractmethod
    async def release(self) -> None:
        """The agents have ended. Remove the nodes, and all that was made for them."""

    @abstractmethod
    async def ending(self, node: Node, suspect: bool) -> HostError | None:
        """Why the platform ends this node, if it does. For a `suspect` it is worth waiting to hear.
        Sets `node.fenced` if the node's processes are known to have ended."""

    @abstractmethod
    async def fence(self, hosts: Sequence[Host]) -> None:
        """End these nodes of an earlier command, and return when they have. Raises HostError."""


class ControllerTransport(Transport):
    """To a node of an `on_demand` cluster in which a detached controller lives. The host's `target`
    is the results folder, on `storage`. `open` finds the node for that folder, or makes one."""

    @abstractmethod
    def command(self, argv: Sequence[str]) -> list[str]:
        """After `open`: what runs `argv` there, with standard input and output connected."""

    @abstractmethod
    async def equip(self, node: Node) -> None:
        """Give the node what a controller needs to use the cluster. Raises HostError."""
