"""Whether a node may serve a run."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from muster.core.cluster import Cluster
from muster.core.errors import HostError
from muster.core.manifest import Run
from muster.core.text import count
from muster.fleet.node import Node


class Admission:
    def __init__(
        self, cluster: Cluster, note: Callable[[str], None], name: str = "", wait: bool = False
    ) -> None:
        """`name` is the experiment's, which others see on its claims."""
        self._cluster = cluster
        self._note = note
        self._name = name
        self._wait = wait

    async def release(self, nodes: Sequence[Node]) -> None:
        """Give up the claims on these nodes. Raises nothing."""

    async def wait(self, run: Run, found: int, errors: Sequence[HostError]) -> bool:
        """After a try that found too few nodes: pause, and say whether to try again."""
        return False

    async def admit(self, node: Node, run: Run) -> None:
        """Raises HostError, which says why not."""
        have = node.facts.accelerators
        if run.per_accelerator and run.ranks_per_node > max(have, 1):
            problem = f"has {count(have, 'accelerator')} where others have {run.ranks_per_node}"
            raise HostError(node.name, problem, "Check it, or set `ranks_per_node`.", "environment")
        # A folder with a slot in it, such as the run folder, is made at the start.
        if "\0" not in run.workdir and not await node.call("files.can_enter", path=run.workdir):
            problem = f"has no working folder {run.workdir} that this user can enter"
            advice = "Put the code there, or set `workdir` to a folder that the nodes have."
            raise HostError(node.name, problem, advice, "environment")

    def chosen(self, nodes: Sequence[Node], run: Run) -> None:
        slots = {node.host.slots for node in nodes} - {None, run.ranks_per_node}
        if slots and run.per_accelerator:
            self._note(
                f"Each node runs {count(run.ranks_per_node, 'rank')}, whatever the hostfile's "
                "slots say: the default is one per accelerator, else 1. Set `ranks_per_node`."
            )
