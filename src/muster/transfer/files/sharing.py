"""Which nodes see one and the same destination, and which see the source itself there."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from muster.agent.transfer.tree import places as tree_places
from muster.core.errors import HostError
from muster.fleet.fleet import fan_out
from muster.fleet.node import Node
from muster.fleet.tasks import within

Place = dict[str, Any]  # from `tree_places.describe`
_TIMEOUT = 8.0


@dataclass(frozen=True)
class Group:
    """Nodes for which one copy does."""

    nodes: list[Node]
    is_source: bool = False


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
    token = os.urandom(8).hex()

    def mark(there: bool) -> Awaitable[bool]:
        return within(first, first.call(tree_places.mark, dest, token, there), _TIMEOUT)

    if may_write and await fan_out([mark(there=True)]) == [True]:
        try:
            sees = await fan_out(
                within(node, node.call(tree_places.sees, dest, token), _TIMEOUT) for node in others
            )
            like_source = like_source and tree_places.sees(str(source), token)
        finally:
            await fan_out([mark(there=False)])
    elif may_write:
        return [Group([node]) for node in nodes]
    else:
        sees = [places[node]["changed"] == places[first]["changed"] for node in others]
        like_source = like_source and here["changed"] == places[first]["changed"]
    with_first = {node for node, answer in zip(others, sees, strict=True) if answer is True}
    rest = [Group([node]) for node in others if node not in with_first]
    return [Group([first, *(n for n in others if n in with_first)], like_source), *rest]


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
