"""Which folders belong to a run, here and on the nodes, and removing them."""

from __future__ import annotations

import asyncio
import os
import posixpath
import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from muster.agent.transfer.tree import space
from muster.backends.base import Allocation
from muster.core.errors import HostError
from muster.core.record import RunRecord
from muster.engine.untouched import PASSED_ON
from muster.fleet.fleet import fan_out
from muster.fleet.node import Node
from muster.store.files import WORK
from muster.store.folder import Folder
from muster.store.history import Entry

HERE = ""  # in place of a host's name
VOLUME = "volume"  # and the storage of nodes that were made on demand, and have gone


@dataclass
class Place:
    host: str
    path: str
    bytes: int = 0
    identity: str = ""
    error: str = ""  # why it cannot be measured


@dataclass
class Item:
    entry: Entry
    places: list[Place] = field(default_factory=list)  # its folder in the results comes first
    chosen: bool = False
    kept: str = ""  # why it stays, although it was chosen
    removed: bool = False

    @property
    def here(self) -> int:
        return self.places[0].bytes

    @property
    def elsewhere(self) -> int:
        """A folder that several hosts share counts once."""
        return sum({place.identity: place.bytes for place in self.places[1:]}.values())

    @property
    def is_to_go(self) -> bool:
        return self.chosen and not self.kept


def own_folders(record: RunRecord, storages: Sequence[str]) -> list[str]:
    """Outside runs/ID. Only a path that ends in a name which Muster made up for this very run,
    since a record may have been edited, and one that ran in place names its successor's folder."""
    made_up = rf"{re.escape(record.id)}-[0-9a-f]{{6}}"
    found = []
    if record.run_dir and re.search(rf"/{made_up}/{WORK}$", record.run_dir):
        found.append(base := posixpath.dirname(record.run_dir))
        # That is the first node's path, and the others may have their homes elsewhere.
        at_home = (f"{one}/{record.folder}" for one in storages if one.startswith("~"))
        found += (p for p in at_home if base.endswith(p[1:]) and re.search(rf"/{made_up}$", p))
    copies = (attempt.inputs.copy for attempt in record.attempts if attempt.inputs)
    copy_name = rf"{made_up}|{PASSED_ON}-[0-9a-f]{{12}}"
    found += (c for c in copies if c and re.search(rf"/\.muster/code/[^/]+/({copy_name})$", c))
    return [path for path in dict.fromkeys(found) if path.startswith(("/", "~/"))]


def items_of(
    folder: Folder, entries: Sequence[Entry], chosen: Container[Path], logins: Container[str]
) -> list[Item]:
    """`logins` are the hosts to ask. The folders on any other are looked for on this machine."""
    items = [Item(entry, chosen=entry.path in chosen) for entry in entries]
    storages = [Allocation().storage, *(c.storage for c in folder.manifest.clusters if c.storage)]
    # A run that went on in another's folder has it too. It belongs to the newest that stays.
    owners = {
        path: item
        for item in sorted(items, key=lambda item: not item.chosen)
        for path in own_folders(item.entry.record, storages)
    }
    for item in items:
        item.places.append(Place(HERE, str(item.entry.path)))
    for path, item in owners.items():
        names = (host.name for attempt in item.entry.record.attempts for host in attempt.hosts)
        hosts = [name for name in dict.fromkeys(names) if name in logins]
        if item.entry.record.run.node_image:
            lasts = any(PurePosixPath(path).is_relative_to(one) for one in storages[1:])
            hosts = [VOLUME] if lasts and VOLUME in logins and not os.path.lexists(path) else []
        in_results = PurePosixPath(path).is_relative_to(folder.store.root)
        item.places += [Place(host, path) for host in ([] if in_results else hosts) or [HERE]]
    return items


class Disks:
    """This machine's and the nodes'. `nodes` has why a host cannot be reached, if it cannot."""

    def __init__(self, nodes: Mapping[str, Node | HostError]) -> None:
        self._nodes = nodes

    async def measure(self, items: Sequence[Item]) -> None:
        for place, answer in await self._ask(space.measure, items):
            if isinstance(answer, HostError):
                place.error = str(answer)
            elif answer:
                place.bytes, place.identity = answer["bytes"], answer["identity"]
        for item in items:
            found = (place for place in item.places[1:] if place.identity or place.error)
            item.places[1:] = {(place.host, place.identity): place for place in found}.values()

    async def keep_what_is_in_use(self, items: Sequence[Item]) -> None:
        going = [item for item in items if item.is_to_go]
        owners = {id(place): item for item in going for place in item.places}
        for place, answer in await self._ask(space.users, going):
            if isinstance(answer, HostError):
                owners[id(place)].kept = str(answer)
            elif answer:
                where = f"on {place.host}" if place.host else "here"
                owners[id(place)].kept = f"process {answer} {where} is using {place.path}."

    async def remove(self, item: Item) -> None:
        """The record goes last, so that whatever is left on a node can be found again."""
        own, *others = item.places
        # Hosts that share a folder would get in each other's way.
        first = list({place.identity: place for place in others}.values())
        for places in (first, [place for place in others if place not in first], [own]):
            answers = await fan_out(self._call(p.host, space.remove, p.path) for p in places)
            if errors := [answer for answer in answers if isinstance(answer, HostError)]:
                item.kept = f"not all of it could be removed: {errors[0]}"
                return
        item.removed = True

    async def _ask(
        self, function: Callable[[list[str]], list[Any]], items: Sequence[Item]
    ) -> list[tuple[Place, Any]]:
        by_host: dict[str, list[Place]] = {}
        for place in (place for item in items for place in item.places):
            by_host.setdefault(place.host, []).append(place)
        answers = await fan_out(
            self._call(host, function, [place.path for place in places])
            for host, places in by_host.items()
        )
        return [
            (place, answer if isinstance(answer, HostError) else answer[at])
            for places, answer in zip(by_host.values(), answers, strict=True)
            for at, place in enumerate(places)
        ]

    async def _call(self, host: str, function: Callable[[Any], Any], argument: Any) -> Any:
        if host == HERE:
            try:
                return await asyncio.to_thread(function, argument)
            except OSError as error:
                raise HostError("this machine", f"says: {error.strerror}") from None
        if isinstance(node := self._nodes[host], HostError):
            raise node
        return await node.call(function, argument)
