"""The folders and images that hosts are to have."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from pathlib import Path

from muster.core.errors import HostError
from muster.core.prepare import Folder
from muster.core.text import count
from muster.fleet.node import Node
from muster.provision.images.engine import find_engines, full_tag
from muster.provision.images.spread import Placed, Spread
from muster.provision.relay.cargo import Setting
from muster.provision.setup.outcome import Outcome
from muster.provision.sync.copy import Options, Synced, copy_listing
from muster.provision.sync.listing import list_source


async def bring_folder(
    nodes: Sequence[Node], folder: Folder, setting: Setting, dry_run: bool
) -> dict[str, Outcome]:
    listing = await asyncio.to_thread(list_source, Path(folder.src))
    if left_out := listing.left_out:
        setting.note(
            f"Left out of {folder.src}: {count(len(left_out), 'path')}, such as {left_out[0]}. "
            "`muster sync --all` copies everything."
        )

    def outcome(result: Synced | HostError) -> Outcome:
        if isinstance(result, HostError):
            return Outcome.failure(result)
        what = count(result.files, "file") if result.files else "folders, links or modes"
        return Outcome.of(f"{folder.dest}: {what}") if result.changed else Outcome.of()

    results = await copy_listing(nodes, listing, folder.dest, Options(dry_run=dry_run), setting)
    return {name: outcome(result) for name, result in results.items()}


async def bring_image(
    nodes: Sequence[Node], tag: str, setting: Setting, dry_run: bool
) -> dict[str, Outcome]:
    def outcome(result: Placed | HostError) -> Outcome:
        if isinstance(result, HostError):
            return Outcome.failure(result)
        return Outcome.of(f"{tag} {result.how}") if result.changed else Outcome.of()

    engines, errors = await find_engines(nodes)
    spread = Spread(engines, setting)
    await spread.ensure(full_tag(tag), dry_run)
    return {name: outcome(result) for name, result in {**spread.outcomes, **errors}.items()}
