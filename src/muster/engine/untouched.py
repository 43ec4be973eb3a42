"""Copies of the code that a job left as they were made, and which can so serve another.

An interpreter that `preload` keeps waiting can only run the script of the folder that it began in.
"""

from __future__ import annotations

import asyncio
import contextlib
from dataclasses import dataclass
from posixpath import dirname

from muster.agent.transfer.tree import space
from muster.fleet.fleet import fan_out
from muster.fleet.node import Node

PASSED_ON = "preload"  # begins the name of such a copy, where others have their run's id
_TO_REMOVE = 5.0  # seconds. A copy that stays holds only code


@dataclass(frozen=True)
class Copy:
    dest: str
    version: str  # of the code
    nodes: tuple[Node, ...]  # that have it


class Untouched:
    """No run's record names them."""

    def __init__(self) -> None:
        self._copies: list[Copy] = []

    def put(self, copy: Copy) -> None:
        self._copies.append(copy)

    def take(self, new: Copy) -> Copy:
        """One that can stand for `new`, best from its first node. Else `new` itself."""
        kind = dirname(new.dest), new.version
        fitting = [one for one in self._copies if (dirname(one.dest), one.version) == kind]
        if not fitting:
            return new
        old = max(fitting, key=lambda one: new.nodes[0] in one.nodes)
        self._copies.remove(old)
        return Copy(old.dest, old.version, tuple(dict.fromkeys(new.nodes + old.nodes)))

    async def remove(self) -> None:
        copies, self._copies = self._copies, []
        calls = [node.call(space.remove, one.dest) for one in copies for node in one.nodes]
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(fan_out(calls), _TO_REMOVE)
