"""One sync: compare, send what differs, and finish."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import os
from collections.abc import Callable, Sequence
from typing import Any

from muster.agent.transfer.tree import finish as tree_finish
from muster.agent.transfer.tree import places as tree_places
from muster.core import debug
from muster.core.errors import HostError
from muster.fleet.fleet import Fleet, fan_out, guarded
from muster.fleet.node import CallError, Node
from muster.fleet.tasks import Stalled, TaskGroup, ready_batches, to_daemon_thread, within
from muster.transfer.files.diff import TIMEOUT, Options, SyncDiff, Synced
from muster.transfer.files.listing import Listing
from muster.transfer.files.payload import Files
from muster.transfer.files.sharing import Group, Place, find_groups, refuse_deleting
from muster.transfer.relay.broadcast import OnNode, broadcast
from muster.transfer.relay.payload import TransferContext

Outcomes = dict[str, Synced | HostError]

_DELETING = 3600.0  # nobody has counted what the folders hold. The next sync goes on from there


async def copy_to_fleet(
    fleet: Fleet,
    list_it: Callable[[], Listing],
    dest: str,
    options: Options,
    context: TransferContext,
) -> Outcomes:
    """The source is listed while the hosts are reached, and a slow one holds up no other."""
    listing = to_daemon_thread(list_it)
    outcomes: Outcomes = {}
    async for batch in ready_batches(map(fleet.connect, fleet.cluster.hosts)):
        outcomes.update({error.host: error for error in batch if isinstance(error, HostError)})
        nodes = [node for node in batch if isinstance(node, Node)]
        outcomes.update(await copy_listing(nodes, await listing, dest, options, context))
        # The fleet would wait once more for each of these to end its agent.
        await fan_out(n.close(0) for n in nodes if isinstance(outcomes[n.name], Stalled))
    return outcomes


async def copy_listing(
    nodes: Sequence[Node],
    listing: Listing,
    dest: str,
    options: Options,
    context: TransferContext,
    on_synced: OnNode = lambda node: None,
) -> Outcomes:
    """`on_synced` hears of each node as soon as it has all, whatever the others are doing."""
    sync = _Sync(listing, dest, options, context, on_synced)
    todo = list(nodes)
    # Where the node that copied for others was lost, one of them takes its turn.
    while todo := [node for node in todo if node.name not in sync.outcomes]:
        async for batch in ready_batches(map(sync.describe, todo)):
            places = dict(sync.sort_out(batch))
            groups = await find_groups(places, listing.source, dest, not options.dry_run)
            await sync.serve(groups)
    return {node.name: sync.outcomes[node.name] for node in nodes}


class _Sync:
    def __init__(
        self,
        listing: Listing,
        dest: str,
        options: Options,
        context: TransferContext,
        on_synced: OnNode,
    ) -> None:
        self.outcomes: Outcomes = {}
        self._on_synced = on_synced
        self._listing, self._dest, self._options, self._context = listing, dest, options, context
        self._key = os.urandom(8).hex()
        self._diff = SyncDiff(listing, dest, options, self._key)
        self._groups: dict[str, Group] = {}  # by the node that copies

    async def describe(self, node: Node) -> tuple[Node, Place]:
        place = await within(node, node.call(tree_places.describe, path=self._dest), TIMEOUT)
        if self._options.delete and not self._listing.file:
            await within(
                node, refuse_deleting(node, place, self._listing.source, self._dest), TIMEOUT
            )
        return node, place

    def sort_out(self, results: Sequence[Any]) -> list[Any]:
        """Note the errors, and return the rest."""
        for result in results:
            if isinstance(result, HostError):
                self._fail(result)
        return [result for result in results if not isinstance(result, HostError)]

    async def serve(self, groups: list[Group]) -> None:
        for group in groups:
            if group.is_source:
                for node in group.nodes:
                    self._note(node, Synced(is_source=True))
            else:
                self._groups[group.nodes[0].name] = group
        async for batch in ready_batches(self._diff.of(g.nodes) for g in groups if not g.is_source):
            await self._carry_out(dict(self.sort_out(batch)))

    async def _carry_out(self, plans: dict[Node, Synced]) -> None:
        files = Files(self._listing, self._key)

        async def finish(node: Node) -> None:
            self.sort_out([await guarded(self._finish(node, plans[node], files))])

        async with TaskGroup() as tasks:
            needy = []
            for node, plan in plans.items():
                if plan.files and not self._options.dry_run:
                    needy.append(node)
                else:
                    tasks.start(finish(node))
            errors = await broadcast(
                needy, files, self._context, on_served=lambda node: tasks.start(finish(node))
            )
            self.sort_out(list(errors.values()))

    async def _finish(self, node: Node, plan: Synced, files: Files) -> None:
        listing = self._listing
        unread = {listing.paths[i]: files.unreadable[i] for i in files.missing.get(node, ())}
        unread.update(listing.unreadable)
        # What could not be read may be the only copy's new name, so nothing is deleted then.
        delete = [] if unread else [path.removesuffix("/") for path in plan.deleted]
        if not self._options.dry_run:
            with debug.suppress(CallError) if unread else contextlib.nullcontext():
                call = node.call(tree_finish.finish, key=self._key, delete=delete)
                seconds = TIMEOUT + len(listing.paths) / 100 + _DELETING * bool(delete)
                await within(node, call, seconds)
            plan = dataclasses.replace(plan, bytes=files.sent.get(node, 0))
        if unread:
            path, reason = next(iter(unread.items()))
            more = f" and {len(unread) - 1:,} more" if len(unread) > 1 else ""
            problem = f"lacks {listing.root / path}{more}, which cannot be read here ({reason})"
            advice = "" if self._options.dry_run else "All else was copied."
            raise HostError(node.name, problem, advice, "environment")
        self._succeed(node, plan)

    def _succeed(self, node: Node, synced: Synced) -> None:
        for other in self._groups.pop(node.name).nodes:
            if other is not node:
                self._note(other, dataclasses.replace(synced, through=node.name))
        self._note(node, synced)

    def _note(self, node: Node, synced: Synced) -> None:
        self.outcomes[node.name] = synced
        self._on_synced(node)

    def _fail(self, error: HostError) -> None:
        if isinstance(error, CallError):
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            advice = "Free some space there, and try again." if full else ""
            if error.errno in (errno.EACCES, errno.EROFS):
                advice = "Name a destination that this user can write to, such as '~/NAME'."
            error = HostError(error.host, error.problem, advice, error.cause)
        group = self._groups.pop(error.host, None)
        if group and error.cause != "host-lost":
            for node in group.nodes:
                problem = f"shares {self._dest} with {error.host}, which {error.problem}"
                self.outcomes[node.name] = HostError(node.name, problem, error.advice, error.cause)
        self.outcomes[error.host] = error
