"""Where a run's folder and logs are on the nodes."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from muster.agent.runtime import files
from muster.core.cluster import Cluster
from muster.core.errors import InputError
from muster.core.hostlist import fold
from muster.core.job import attempt_name
from muster.core.record import RunRecord
from muster.fleet.fleet import fan_out, on_all
from muster.fleet.node import Node
from muster.launch import workloads
from muster.store.files import WORK, Store

# Whether the nodes see the results folder: as its owner, as another user who may write, or not.
Sharing = Literal["own", "writable", "none"]
_HOME_STORAGE = "~/muster"


@dataclass(frozen=True)
class Layout:
    """A leading `~` is still to be filled in by `at_home`."""

    sharing: Sharing
    storage: str
    run_dir: str
    attempt_dir: str
    workloads: str
    logs_in_place: bool  # the nodes write the logs straight into the results folder
    files_in_place: bool  # and the run folder is in it too


def plan_layout(
    record: RunRecord, attempt: int, cluster: Cluster, store: Store, sharing: Sharing
) -> Layout:
    if record.sharing == "none":  # the run's folder stays where its first attempt had it
        sharing = "none"
    own = str(store.folder(record.id))
    in_place = sharing == "own" and not cluster.storage
    storage = _storage(cluster, store, sharing)
    base = own if in_place else f"{storage}/{record.folder}"
    return Layout(
        sharing=sharing,
        storage=storage,
        run_dir=f"{base}/{WORK}",
        attempt_dir=f"{own if sharing == 'own' else base}/{attempt_name(attempt)}",
        workloads=f"{storage}/.muster/{workloads.archive_name()}",
        logs_in_place=sharing == "own",
        files_in_place=in_place,
    )


def _storage(cluster: Cluster, store: Store, sharing: Sharing) -> str:
    default = {"own": str(store.root), "writable": f"{store.root}/nodes", "none": _HOME_STORAGE}
    return cluster.storage or default[sharing]


class Storage:
    """Asks each node once what it shares, and sends it the workloads once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._sharing: dict[Node, Sharing] = {}
        self._proved: dict[str, Sharing] = {}
        self._sent: set[tuple[Node, str]] = set()

    async def sharing(self, nodes: Sequence[Node]) -> Sharing:
        found = set(await on_all(map(self._ask, nodes)))
        found.update(self._proved[node.name] for node in nodes if node.name in self._proved)
        return "none" if "none" in found else "writable" if "writable" in found else "own"

    async def require_shared(self, nodes: Sequence[Node], cluster: Cluster, where: str) -> None:
        """Raises InputError unless each node reads what the first writes under `storage`."""
        if not nodes:
            return
        sharing = await self.sharing(nodes)
        storage, token = _storage(cluster, self._store, sharing), os.urandom(12).hex().encode()
        path = f"{storage}/.muster/proof-{token.decode()}"
        await nodes[0].call(files.write, data=token, path=path)
        answers = await fan_out(node.call(files.read, path=path) for node in nodes)
        await nodes[0].call(files.remove, path=path)
        if apart := [n.name for n, answer in zip(nodes, answers, strict=True) if answer != token]:
            raise InputError(
                "`spares` needs shared storage, or a spare would have no checkpoint, "
                f"but {storage} on {nodes[0].name} is not the same folder on {fold(apart)}. "
                "Set `storage` to a shared folder, or remove `spares`.",
                where,
            )
        self._proved.update((node.name, sharing) for node in nodes)

    async def send_workloads(self, nodes: Sequence[Node], path: str) -> None:
        new = [node for node in nodes if (node, path) not in self._sent]
        await on_all(
            n.call(files.write, data=workloads.archive(), path=path, keep=True) for n in new
        )
        self._sent.update((node, path) for node in new)

    async def _ask(self, node: Node) -> Sharing:
        if node not in self._sharing:
            path, content = str(self._store.claim_file), self._store.claim_note
            self._sharing[node] = await node.call(files.sharing, path=path, content=content)
        return self._sharing[node]
