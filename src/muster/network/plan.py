"""Where a set of nodes meets, and each node's network variables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from muster.core.cluster import Network
from muster.core.errors import HostError
from muster.core.manifest import Run
from muster.fleet.node import Node
from muster.network.rendezvous import Rendezvous, candidates, find_rendezvous
from muster.network.variables import network_variables


@dataclass(frozen=True)
class NetworkPlan:
    address: str  # of the first node
    interfaces: tuple[str | None, ...]  # for each node
    variables: tuple[dict[str, str], ...]  # for each node


class NetworkPlanner:
    """Probes each set of nodes once, however many runs use it."""

    def __init__(self, network: Network, note: Callable[[str], None]) -> None:
        self._network = network
        self._note = note
        self._meetings: dict[tuple[Node, ...], Rendezvous] = {}

    async def plan(self, nodes: Sequence[Node], run: Run) -> NetworkPlan:
        """Raises HostError."""
        meeting = await self._meet(nodes, required=run.launcher not in ("node", "none"))
        variables = tuple(
            network_variables(interface, node.facts, self._network)
            for node, interface in zip(nodes, meeting.interfaces, strict=True)
        )
        return NetworkPlan(meeting.address, meeting.interfaces, variables)

    async def _meet(self, nodes: Sequence[Node], required: bool) -> Rendezvous:
        """Without `required`, nodes that cannot reach each other get a warning and a best guess."""
        key = tuple(nodes)
        if key not in self._meetings:
            try:
                self._meetings[key] = await find_rendezvous(nodes, self._network)
            except HostError as error:
                guesses = candidates(nodes, self._network)
                if required or error.cause != "network" or not guesses:
                    raise
                self._note(f"Warning: {error}")
                return Rendezvous(guesses[0], (self._network.interface,) * len(nodes))
        return self._meetings[key]
