"""What a kind of cluster must tell Muster. docs/backends.md shows how to add one.

A Backend answers three questions: how to reach a node (Transport), what holds on the nodes
(Allocation), and, if they are not there to stay, how to get them (scheduler.py or provider.py).
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from muster.core.cluster import Cluster, Host
from muster.core.container import Container, Runtime

if TYPE_CHECKING:
    from muster.backends.provider import NodeRequest
    from muster.backends.scheduler import Scheduler
    from muster.core.job import NodeJob
    from muster.fleet.node import Node
    from muster.launch.processes import Launch

Note = Callable[[str], None]  # shows the user a line


class Shell(Protocol):
    noise: bytes  # what was printed before the shell began


S = TypeVar("S", bound=Shell)
BeginShell = Callable[[Sequence[str], float], Awaitable[S]]  # given argv, and seconds to wait


class Transport(ABC):
    """How to reach the nodes. It lives as long as one Fleet."""

    reopens = False  # it has `reopen`
    # The connection is a login over a network. It can break while the agent lives on, so a new one
    # may take over, and a command that ends with 255 may never have reached the host.
    logs_in = False
    hides_breaks = False  # a broken connection may end with status 0, as an ended agent's does

    @abstractmethod
    async def open(self, host: Host) -> Node:
        """A node whose agent has said hello. Raises HostError."""

    async def reopen(self, host: Host, seconds: float) -> Node:
        """A second agent, on a connection of its own. Raises HostError."""
        raise NotImplementedError

    def outdated(self, node: Node) -> bool:
        """Whether a node that still answers needs a new agent before its next job."""
        return False

    async def shell(self, host: Host, begin: BeginShell[S], timeout: float | None) -> S | None:
        """Start `sh` for `muster exec` without an agent. None leaves it to the agent."""
        return None

    async def retire(self, host: Host) -> None:
        """The host has gone silent, so keep no connection to it for later."""
        return

    async def close(self) -> None:
        """The agents have ended. Give up whatever was made for them."""
        return


class RankStarter:
    """The cluster's own program for starting ranks. This one takes none, so Muster starts them."""

    # The container runtimes that work only through it, each with shell text that tries it on a
    # node. That ends with 127 if it is not installed.
    runtimes: Mapping[Runtime, str] = {}
    # How those of a run's `env` begin that it needs outside a container.
    variables: tuple[str, ...] = ()

    def takes(self, launch: Launch) -> bool:
        return False

    def task_setup(self, launch: Launch, nodes: Sequence[int]) -> Mapping[int, str]:
        """By rank, shell text that sets what this program would tell the rank, whoever starts it.
        `nodes` holds the numbers of those that take part."""
        return {}

    def lead(self, launch: Launch, shares: Sequence[NodeJob]) -> NodeJob:
        """The first node's share, with the launcher that starts the ranks of all nodes."""
        raise NotImplementedError


@dataclass(frozen=True)
class Allocation:
    """What holds on the nodes. It is all that engine, launch and health know of a backend."""

    one_machine: bool = False  # every node is the controller's machine
    holds_controller: bool = False  # the controller runs among the nodes, not on a workstation
    sees_controller_files: bool = False  # under the same paths
    inherits_environment: bool = False  # the controller's variables reach the ranks
    exclusive: bool = False  # no other experiment can get its accelerators, so none are claimed
    rank_starter: RankStarter = field(default=RankStarter())
    # A Provider makes the nodes from the run's image, so each is the run's container.
    on_demand: bool = False
    storage: str = "~/muster"  # for a cluster that names none


@dataclass(frozen=True)
class Choice:
    """What a backend makes of its key."""

    hosts: Sequence[Host] = ()  # none, if a scheduler hands them out
    config: dict[str, Any] | None = None  # JSON data, which becomes `Cluster.config`
    # JSON data that stands for the machines in a run's id. By default the hosts themselves do.
    hardware: Any = None
    # With `on_demand`, `hosts` are stand-ins, and this serves where an experiment names no image.
    image: Container | None = None


@dataclass(frozen=True)
class Key:
    """A backend's key in the cluster file. A mapping may stand in the experiment file too."""

    type: Any  # as for a field of `muster.config.fields.Section`
    # Given the cluster's value and the experiment's, as far as they are set, and --exclude.
    choose: Callable[[Sequence[Any], str | None], Choice]
    help: Mapping[str, str] = field(default_factory=dict)  # for editors, by the path in the file


@dataclass(frozen=True)
class CurrentJob:
    id: str
    hosts: tuple[Host, ...]
    queue: str = ""  # stands for the machines in a run's id, if the backend has no key


class Backend(ABC):
    """Most commands load every backend, so each method imports what it needs by itself."""

    # How its variables begin that differ from job to job, and so are no inputs of a run.
    job_variables: tuple[str, ...] = ()
    # Those by which mpirun would find its job, and start the ranks through the scheduler.
    hidden_from_mpirun: tuple[str, ...] = ()

    def key(self) -> Key | None:
        """Called only where the user types, so it may use pydantic."""
        return None

    @abstractmethod
    def transport(self, cluster: Cluster, lease: float, note: Note) -> Transport: ...

    def allocation(self) -> Allocation:
        return Allocation()

    def accelerators(self, cluster: Cluster) -> int | None:
        """How many each node has, if that is known without asking a node."""
        return None

    def objection(self, cluster: Cluster, image: Container) -> str | None:
        """With `on_demand`: why no node can be made from this, as a message."""
        return None

    def render(self, cluster: Cluster, request: NodeRequest, lease: float) -> str:
        """With `on_demand`: what the Provider would send, for --dry-run."""
        raise NotImplementedError

    def for_controller(self, cluster: Cluster, image: Container | None) -> Cluster | None:
        """With `on_demand`: a cluster whose transport is a ControllerTransport, if it has one."""
        return None

    def scheduler(self, cluster: Cluster) -> Scheduler:
        """Needed if the key gives no hosts."""
        raise NotImplementedError

    def site(self, cluster: Cluster) -> str:
        """Tells this cluster from others, whose hosts may have the same names. It must be the same
        inside a job and outside. May raise NoAnswer."""
        return cluster.backend

    def machine(self, cluster: Cluster, host: Host) -> str:
        """What a host's history is kept under, within its `site`."""
        return host.name

    def excluding(self, cluster: Cluster, names: Sequence[str]) -> Cluster:
        """For a cluster that lists no hosts: one that is given none of these."""
        return cluster

    def drain_command(self, cluster: Cluster, name: str, why: str) -> str | None:
        """What an administrator types to keep all jobs off a host. Muster only prints it."""
        return None

    def resume_command(self, cluster: Cluster, name: str) -> str | None:
        """What undoes that."""
        return None

    def current_job(self) -> CurrentJob | None:
        """The job of its scheduler that this process runs in."""
        return None

    def suggestion(self, in_job: bool) -> tuple[dict[str, str], str] | None:
        """Its keys and a comment for `muster init`, if this machine can submit to it."""
        return None


def with_excluded(cluster: Cluster, names: Sequence[str]) -> Cluster:
    """`Backend.excluding`, for a backend that keeps the hosts of -x as `exclude` in its config."""
    config = cluster.config or {}
    both = list(dict.fromkeys([*config.get("exclude", ()), *names]))
    return replace(cluster, config=config | {"exclude": both}) if names else cluster
