"""Where a run's folder and logs are on the nodes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from muster.core.cluster import Cluster
from muster.core.job import attempt_name
from muster.core.record import RunRecord
from muster.fleet.fleet import on_all
from muster.fleet.node import Node
from muster.launch import workloads
from muster.results.lock import LOCK_NAME
from muster.results.store import WORK, Store

# Whether the nodes see the results folder: as its owner, as another user who may write, or not.
Sharing = Literal["own", "writable", "none"]
_HOME_STORAGE = "~/muster"


@dataclass(frozen=True)
class Layout:
    """A leading `~` is still to be filled in by `at_home`."""

    storage: str
    run_dir: str
    attempt_dir: str
    workloads: str
    logs_in_place: bool  # the nodes write the logs straight into the results folder
    files_in_place: bool  # and the run folder is in it too


def plan_layout(
    record: RunRecord, attempt: int, cluster: Cluster, store: Store, sharing: Sharing
) -> Layout:
    own = str(store.folder(record.id))
    in_place = sharing == "own" and not cluster.storage
    default = {"own": str(store.root), "writable": f"{store.root}/nodes", "none": _HOME_STORAGE}
    storage = cluster.storage or default[sharing]
    base = own if in_place else f"{storage}/{record.folder}"
    return Layout(
        storage=storage,
        run_dir=f"{base}/{WORK}",
        attempt_dir=f"{own if sharing == 'own' else base}/{attempt_name(attempt)}",
        workloads=f"{storage}/.muster/{workloads.archive_name()}",
        logs_in_place=sharing == "own",
        files_in_place=in_place,
    )


def at_home(path: str, home: str) -> str:
    return home + path[1:] if path == "~" or path.startswith("~/") else path


class Storage:
    """Asks each node once what it shares, and sends it the workloads once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._sharing: dict[Node, Sharing] = {}
        self._sent: set[tuple[Node, str]] = set()

    async def sharing(self, nodes: Sequence[Node]) -> Sharing:
        found = set(await on_all(map(self._ask, nodes)))
        return "none" if "none" in found else "writable" if "writable" in found else "own"

    async def send_workloads(self, nodes: Sequence[Node], path: str) -> None:
        new = [node for node in nodes if (node, path) not in self._sent]
        await on_all(n.call("files.write", workloads.archive(), path=path, keep=True) for n in new)
        self._sent.update((node, path) for node in new)

    async def _ask(self, node: Node) -> Sharing:
        if node not in self._sharing:
            path, content = str(self._store.root / LOCK_NAME), self._store.claim_note
            self._sharing[node] = await node.call("files.sharing", path=path, content=content)
        return self._sharing[node]
