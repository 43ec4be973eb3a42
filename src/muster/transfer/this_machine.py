"""The controller's own machine as a node, so that it takes part in a transfer as any other."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator

from muster.core.cluster import Cluster, Host
from muster.fleet.fleet import Fleet
from muster.fleet.node import Node

HERE = Host("this machine", "localhost", local=True)


@contextlib.asynccontextmanager
async def this_machine() -> AsyncIterator[Node]:
    """Raises HostError where no agent can run, as on macOS."""
    async with Fleet(Cluster((HERE,))) as fleet:
        yield await fleet.connect(HERE)
