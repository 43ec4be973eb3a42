"""Where a set of nodes meets, and each node's network variables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from muster.agent.probes import net
from muster.core.cluster import Network
from muster.core.environment import Environment
from muster.core.errors import HostError
from muster.core.hostlist import fold
from muster.core.manifest import Run
from muster.fleet.fleet import on_all
from muster.fleet.node import CallError, Node
from muster.network import variables
from muster.network.adapters import choose_adapters
from muster.network.fabric import Fabric, read_fabric
from muster.network.rendezvous import Rendezvous, candidates, find_rendezvous
from muster.network.settings import DECLARED, Setting, declared_variables, in_force, own_settings
from muster.network.variables import Settings


@dataclass(frozen=True)
class NetworkPlan:
    address: str  # of the first node
    interfaces: tuple[str | None, ...]  # for each node
    variables: tuple[dict[str, str], ...]  # for each node


@dataclass(frozen=True)
class NodeNetwork:
    detected: Settings  # less those that the user has a say about
    own: Settings
    fabric: Fabric


class NetworkPlanner:
    """Probes each set of nodes once, however many runs use it."""

    def __init__(self, network: Network, note: Callable[[str], None]) -> None:
        self._network = network
        self._note = note
        self._meetings: dict[tuple[Node, ...], Rendezvous] = {}

    async def plan(self, nodes: Sequence[Node], run: Run) -> NetworkPlan:
        """Raises HostError."""
        meeting = await self.meet(nodes, required=run.launcher not in ("node", "none"))
        await require_master_port(nodes[0], run.environment)
        found = []
        for node in await self.explain(nodes, meeting, run.environment):
            # Open MPI refuses a list of interfaces to use beside a list of those not to.
            clash = variables.OPEN_MPI if "_if_exclude" in f"{run.command} {[*node.own]}" else ()
            # What the host sets by itself does not reach into a container.
            hosts = {n: s for n, s in node.own.items() if run.container and s.reason != DECLARED}
            chosen = {n: s for n, s in node.detected.items() if n not in clash} | hosts
            found.append({name: setting.value or "" for name, setting in chosen.items()})
        return NetworkPlan(meeting.address, meeting.interfaces, tuple(found))

    async def explain(
        self, nodes: Sequence[Node], meeting: Rendezvous, layers: Sequence[Environment]
    ) -> list[NodeNetwork]:
        """The adapters are read afresh, because a port may have gone down since the last run."""
        network, facts = self._network, [node.facts for node in nodes]
        fabrics = await on_all(map(_fabric, nodes))
        choices = choose_adapters(fabrics, [own.addresses for own in facts])
        common = variables.mpi_variables(meeting, facts)
        without = [n.name for n, choice in zip(nodes, choices, strict=True) if not choice.ports]
        if 0 < len(without) < len(nodes) and not network.hcas:
            reason = f"no usable RDMA port on {fold(without)}, and NCCL hangs on a mix"
            common["NCCL_IB_DISABLE"] = Setting("1", reason)
            self._note(f"Warning: {reason}. All nodes will use TCP; -x leaves a host out.")
        if network.order and network.order.has_broken_link({node.name for node in nodes}):
            reason = "two hosts cannot connect, and gloo would connect every pair"
            common["TORCH_GLOO_LAZY_INIT"] = Setting("1", reason)
        found = []
        for node, name, fabric, choice in zip(
            nodes, meeting.interfaces, fabrics, choices, strict=True
        ):
            own = in_force(own_settings(layers, node.host, node.facts), network)
            detected = variables.socket_variables(name, node.facts, meeting.reason)
            detected |= variables.fabric_variables(name, node.facts, fabric, choice, network)
            detected = {n: s for n, s in (detected | common).items() if n not in own}
            found.append(NodeNetwork(detected, own, fabric))
        return found

    async def meet(self, nodes: Sequence[Node], required: bool = True) -> Rendezvous:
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
            if missed := self._meetings[key].missed:
                self._note(f"Warning: a faster network is not used, because {missed}")
        return self._meetings[key]


async def require_master_port(master: Node, layers: Sequence[Environment]) -> None:
    """Muster picks a free port itself. Raises HostError if the user's own is taken."""
    port = declared_variables(layers, master.host).get("MASTER_PORT") or ""
    if port.isascii() and port.isdigit() and int(port) < 1 << 16:
        try:
            await master.call(net.try_port, port=int(port))
        except CallError as error:
            problem = f"cannot listen on MASTER_PORT {port} ({error.problem.partition(': ')[2]})"
            advice = "Leave MASTER_PORT out of `env`, and Muster picks a free port."
            raise HostError(master.name, problem, advice, "network") from None


async def _fabric(node: Node) -> Fabric:
    return await read_fabric(node) if node.facts.rdma else Fabric()
