"""A Compose project on each node."""

from __future__ import annotations

from collections.abc import Sequence

from muster.fleet.node import Node
from muster.provision.programs import after_prelude

_PATIENCE = 60.0
_FOR_DOCKER = (["docker", "compose"], ["docker-compose"])
_FOR_PODMAN = (["podman-compose"],)


async def find_compose(
    node: Node, programs: Sequence[list[str]] = (*_FOR_DOCKER, *_FOR_PODMAN), prelude: str = ""
) -> list[str]:
    """The words that start Compose on the node, or none."""
    for words in programs:
        ran = await node.run(after_prelude(node, prelude, [*words, "version"]), _PATIENCE)
        if ran.status == 0:
            return words
    return []
