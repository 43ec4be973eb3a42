"""The files of a Job, on their way to the nodes.

Every node gets the hostfile, so in full it would cost the square of the nodes. Names that count up
travel as ranges. A file that stays long goes to the first node, and then only to those that do not
share its folder.
"""

from __future__ import annotations

import asyncio
import functools
import hashlib
import json
from collections.abc import Mapping

from muster.agent.job import numbered
from muster.agent.runtime import native
from muster.agent.transfer import digests
from muster.fleet.node import Node

_LONG = 4096  # bytes, which are worth a question


class JobFiles:
    def __init__(self, first: Node) -> None:
        self.first_has_them = asyncio.Event()
        self._first = first
        self._pack = functools.cache(_pack)

    async def lacking(self, node: Node, texts: Mapping[str, str]) -> dict[str, numbered.Folded]:
        """By path. Raises HostError."""
        wanted = {}
        for path, text in texts.items():
            parts, digest = self._pack(text)
            if digest and node is not self._first:
                await self.first_has_them.wait()
                if await node.call(digests.afresh, path) == digest:
                    continue
            wanted[path] = parts
        return wanted


def _pack(text: str) -> tuple[numbered.Folded, str]:
    """With its digest, if it is long."""
    parts = numbered.fold(text)
    is_long = len(json.dumps(parts)) > _LONG
    return parts, hashlib.sha256(native.fsencode(text)).hexdigest() if is_long else ""
