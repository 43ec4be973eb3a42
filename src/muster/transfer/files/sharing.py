"""Whether machines share a folder. The proof is a mark that one makes and the others look for."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from muster.agent.transfer.tree import places as tree_places
from muster.core.errors import HostError
from muster.fleet.fleet import fan_out, on_all
from muster.fleet.node import Node
from muster.fleet.tasks import within

Place = dict[str, Any]  # from `tree_places.describe`
# Whether nodes see a folder of the controller's: as its user, as another who may write, or not.
Sharing = Literal["own", "writable", "none"]
_TIMEOUT = 8.0


@dataclass(frozen=True)
class Group:
    """Nodes for which one copy does."""

    nodes: list[Node]
    is_source: bool = False


async def shared_with_controller(nodes: Sequence[Node], folder: Path) -> list[Sharing]:
    """For each node. Raises HostError."""
    token = os.urandom(8).hex()
    tree_places.mark(str(folder), token, there=True)
    try:
        answers = await on_all(node.call(tree_places.sees, str(folder), token) for node in nodes)
    finally:
        tree_places.mark(str(folder), token, there=False)
    return ["none" if answer == "read-only" else answer for answer in answers]


async def shared_with_first(nodes: Sequence[Node], path: str, timeout: float) -> list[Node]:
    """The first node, and those that have its folder at `path`. Raises HostError for the first."""
    async with _marked(nodes[0], path, timeout) as token:
        return [nodes[0], *await _seeing(nodes[1:], path, token, timeout)]


@contextlib.asynccontextmanager
async def _marked(node: Node, path: str, timeout: float) -> AsyncIterator[str]:
    token = os.urandom(8).hex()
    await within(node, node.call(tree_places.mark, path, token, there=True), timeout)
    try:
        yield token
    finally:
        await fan_out([within(node, node.call(tree_places.mark, path, token, False), timeout)])


async def _seeing(nodes: Sequence[Node], path: str, token: str, timeout: float) -> list[Node]:
    calls = (within(node, node.call(tree_places.sees, path, token), timeout) for node in nodes)
    answers = zip(nodes, await fan_out(calls), strict=True)
    return [node for node, answer in answers if isinstance(answer, str) and answer != "none"]


async def find_groups(
    places: dict[Node, Place], source: Path, dest: str, may_write: bool
) -> list[Group]:
    """A node that is in doubt gets a copy of its own, which at worst wastes time."""
    alike: dict[tuple[int, str], list[Node]] = {}
    for node, place in places.items():
        alike.setdefault((place["inode"], place["rest"]), []).append(node)
    here = tree_places.describe(str(source))
    found = await asyncio.gather(
        *(
            _confirm(nodes, places, dest, may_write, source, here, key)
            for key, nodes in alike.items()
        )
    )
    return [group for groups in found for group in groups]


async def _confirm(
    nodes: list[Node],
    places: dict[Node, Place],
    dest: str,
    may_write: bool,
    source: Path,
    here: Place,
    key: tuple[int, str],
) -> list[Group]:
    first, *others = nodes
    like_source = key == (here["inode"], here["rest"])
    if not others and not like_source:
        return [Group(nodes)]
    if may_write:
        try:
            async with _marked(first, dest, _TIMEOUT) as token:
                same = await _seeing(others, dest, token, _TIMEOUT)
                like_source = like_source and tree_places.sees(str(source), token) != "none"
        except HostError:
            return [Group([node]) for node in nodes]
    else:
        same = [node for node in others if places[node]["changed"] == places[first]["changed"]]
        like_source = like_source and here["changed"] == places[first]["changed"]
    return [Group([first, *same], like_source), *(Group([n]) for n in others if n not in same)]


async def refuse_deleting(node: Node, place: Place, source: Path, dest: str) -> None:
    """Raises HostError where --delete would take what the user cannot mean to lose."""
    if place["vital"]:
        what = "the home folder"
    elif place["rest"] == "." and await _holds(node, dest, place["inode"], source.resolve()):
        what = "the source itself"
    else:
        return
    problem = f"has {what} in {dest}, which --delete would empty"
    raise HostError(node.name, problem, "Name a folder of its own as DEST.", "environment")


async def _holds(node: Node, dest: str, inode: int, source: Path) -> bool:
    """By inodes alone, since two machines see different times on a folder that is in use."""
    for folder in source.parents:
        if folder.stat().st_ino == inode:
            path = f"{dest}/{source.relative_to(folder)}"
            below = await node.call(tree_places.describe, path=path)
            if (below["inode"], below["rest"]) == (source.stat().st_ino, "."):
                return True
    return False
