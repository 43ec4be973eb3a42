"""The nodes of one cluster, connected when they are first needed."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import resource
from collections import defaultdict
from collections.abc import Awaitable, Iterable, Sequence
from typing import TypeVar

from muster import backends
from muster.backends.base import Note
from muster.backends.provider import NodeRequest, Provider
from muster.core import debug
from muster.core.cluster import Cluster, Host
from muster.core.errors import HostError, InputError
from muster.fleet.backup import BackupConnection
from muster.fleet.node import Node

T = TypeVar("T")

LOGINS_AT_ONCE = 64


class Fleet:
    """Use it with `async with`: leaving the block ends the agents, and all that they started."""

    def __init__(
        self,
        cluster: Cluster,
        lease: float = 60.0,
        note: Note = lambda message: None,
        empty: bool = False,
    ) -> None:
        """Nodes that are made on demand come with the block, or if it is `empty`, by `provide`."""
        backends.require_hosts(cluster)
        self.cluster = cluster
        self._lease = lease
        self._note = note
        self.transport = backends.named(cluster.backend).transport(cluster, lease, note)
        self.provider = self.transport if isinstance(self.transport, Provider) else None
        self._empty = empty
        self._provided: NodeRequest | None = None
        self._releasing = asyncio.Lock()
        self._nodes: dict[str, Node] = {}
        self._connecting: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._logins = asyncio.Semaphore(LOGINS_AT_ONCE)
        _allow_open_files(4 * len(cluster.hosts) + 256)

    async def __aenter__(self) -> Fleet:
        if self.provider:
            await self.provider.check()
        if self.provider and not self._empty:
            if not (image := self.cluster.node_image):
                advice = f"Set `image` under `{self.cluster.backend}`."
                raise InputError(f"the nodes of this cluster are made from an image. {advice}")
            await self.provide(NodeRequest(image, len(self.cluster.hosts)))
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.gather(*(node.close() for node in self._nodes.values()))
        await self.transport.close()

    async def provide(self, request: NodeRequest) -> bool:
        """Have such nodes as `cluster.hosts`. False if it had them already. Raises HostError."""
        assert self.provider
        nodes = [node for node in self._nodes.values() if not node.host.local]
        if request == self._provided and not any(
            n.lost or self.provider.outdated(n) for n in nodes
        ):
            return False
        await self.release()
        try:
            hosts = await self.provider.provide(request, self.connect)
        except BaseException:
            await self.release()
            raise
        self.cluster, self._provided = dataclasses.replace(self.cluster, hosts=(*hosts,)), request
        return True

    async def release(self) -> None:
        """Give back the nodes that `provide` made."""
        assert self.provider
        async with self._releasing:
            nodes, self._nodes, self._provided = self._nodes, {}, None
            await asyncio.gather(*(node.close() for node in nodes.values()))
            await self.provider.release()

    async def connect_all(self) -> tuple[list[Node], list[HostError]]:
        """The nodes that could be reached, in the cluster's order, and why the others could not."""
        nodes, errors = sort_out(await fan_out(map(self.connect, self.cluster.hosts)))
        return nodes, list(errors.values())

    async def connect(self, host: Host) -> Node:
        """The host's node, with a new agent if the last one was lost. Raises HostError."""
        async with self._connecting[host.name]:
            return await self._connect(host)

    async def _connect(self, host: Host) -> Node:
        backend, transport = backends.named(self.cluster.backend), self.transport
        if host.local and not backend.allocation().one_machine:  # it takes part in a transfer
            backend = backends.named("local")
            transport = backend.transport(self.cluster, self._lease, self._note)
        if node := self._nodes.get(host.name):
            if not (node.lost or transport.outdated(node)):
                return node
            await node.close()
        async with self._logins:
            node = self._nodes[host.name] = await transport.open(host)
        node.allocation = backend.allocation()
        if pids := node.greeting.unkillable:
            await node.close()
            raise unkillable(host.name, pids)
        if transport.reopens:
            reopen = functools.partial(transport.reopen, host)
            node.reconnect = BackupConnection(node, reopen, self._note).establish
            node.resumable, node.hides_breaks = transport.logs_in, transport.hides_breaks
        try:
            await node.begin(self._lease, len(self.cluster.hosts))
        except BaseException:  # the next caller must not get a node without its facts
            node.lose(HostError(host.name, "is no longer connected"))
            raise
        return node


def unkillable(host: str, pids: Iterable[int]) -> HostError:
    return HostError(
        host,
        f"has processes of an earlier job that cannot be killed ({', '.join(map(str, pids))})",
        "They are stuck in a driver or on a dead mount. The host probably needs a reboot.",
        "environment",
    )


async def guarded(call: Awaitable[T]) -> T | HostError:
    try:
        return await call
    except HostError as error:
        debug.trace(error, "set aside")
        return error


async def fan_out(calls: Iterable[Awaitable[T]]) -> list[T | HostError]:
    """Await all of `calls` at once. One host's error is its result, and disturbs no other."""
    return await asyncio.gather(*map(guarded, calls))


def sort_out(results: Sequence[T | HostError]) -> tuple[list[T], dict[str, HostError]]:
    """What went well, and the errors by host."""
    errors = {result.host: result for result in results if isinstance(result, HostError)}
    return [result for result in results if not isinstance(result, HostError)], errors


async def on_all(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Await all of `calls` at once, and then raise the first host's error, if there is one."""
    results = []
    for result in await fan_out(calls):
        if isinstance(result, HostError):
            raise result
        results.append(result)
    return results


def _allow_open_files(needed: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < needed:
        with debug.suppress(ValueError, OSError):
            allowed = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
