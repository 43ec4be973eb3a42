"""The folders and images that hosts are to have."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Protocol

from muster.core.errors import HostError
from muster.core.prepare import Folder
from muster.core.text import count
from muster.fleet.fleet import sort_out
from muster.fleet.node import Node
from muster.fleet.tasks import ready_batches, to_daemon_thread
from muster.hosts.setup.outcome import StepOutcome
from muster.transfer.files.copy import copy_listing
from muster.transfer.files.diff import Options, Synced
from muster.transfer.files.listing import Listing, list_source
from muster.transfer.images.engine import find_answering_engine, full_tag
from muster.transfer.images.spread import Placed, Spread
from muster.transfer.relay.payload import TransferContext


class Report(Protocol):
    def __call__(self, step: str, outcomes: Mapping[str, StepOutcome], part: str = "") -> None:
        """How hosts fared in one part of a step. It replaces what was said of that part before."""


class Content:
    """Folders and images travel side by side, so a host that stalls on one delays no other."""

    def __init__(
        self,
        folders: Sequence[Folder],
        tags: Sequence[str],
        context: TransferContext,
        dry_run: bool,
        report: Report,
    ) -> None:
        self._folders = folders
        self._context, self._dry_run, self._report = context, dry_run, report
        self._listings: dict[str, Listing] = {}
        self._spreads = {tag: Spread([], self._share("images")) for tag in tags}
        self._turns: dict[object, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._progress: dict[object, tuple[int, int]] = {}

    async def bring_folder(self, nodes: Sequence[Node], folder: Folder) -> None:
        def outcome(result: Synced | HostError) -> StepOutcome:
            if isinstance(result, HostError):
                return StepOutcome.failure(result)
            what = count(result.files, "file") if result.files else "folders, links or modes"
            return StepOutcome.of(f"{folder.dest}: {what}") if result.changed else StepOutcome.of()

        # Folders that go into one another take turns, in the order written.
        dests = (PurePosixPath(other.dest) for other in self._folders)
        top = min(dest for dest in dests if PurePosixPath(folder.dest).is_relative_to(dest))
        async with self._turns[top]:
            listing, options = await self._listing(folder.src), Options(dry_run=self._dry_run)
            results = await copy_listing(nodes, listing, folder.dest, options, self._share(top))
        fared = {name: outcome(result) for name, result in results.items()}
        self._report("sync", fared, f"{folder.src} {folder.dest}")

    async def bring_images(self, nodes: Sequence[Node]) -> None:
        """One after another, since an engine stages a whole image on its disk."""

        def outcome(tag: str, result: Placed | HostError) -> StepOutcome:
            if isinstance(result, HostError):
                return StepOutcome.failure(result)
            return StepOutcome.of(f"{tag} {result.how}") if result.changed else StepOutcome.of()

        async for batch in ready_batches(map(find_answering_engine, nodes)):
            engines, errors = sort_out(batch)
            self._report("images", {name: StepOutcome.failure(e) for name, e in errors.items()})
            async with self._turns["images"]:
                for tag, spread in self._spreads.items() if engines else ():
                    spread.add(engines)
                    await spread.ensure(full_tag(tag), self._dry_run)
                    fared = {name: outcome(tag, one) for name, one in spread.outcomes.items()}
                    self._report("images", fared, tag)

    async def _listing(self, src: str) -> Listing:
        if src not in self._listings:
            listing = self._listings[src] = await to_daemon_thread(
                functools.partial(list_source, Path(src))
            )
            if left_out := listing.left_out:
                self._context.note(
                    f"Left out of {src}: {count(len(left_out), 'path')}, such as {left_out[0]}. "
                    "`muster sync --all` copies everything."
                )
        return self._listings[src]

    def _share(self, key: object) -> TransferContext:
        """One bar shows the sum of all the copies."""

        def progress(done: int, total: int) -> None:
            self._progress[key] = done, total
            self._context.progress(*map(sum, zip(*self._progress.values(), strict=True)))

        return dataclasses.replace(self._context, progress=progress)
