"""Giving an attempt its frozen code on the nodes.

The code is first brought up to date in a numbered folder under `storage`, so that only what has
changed travels. No job runs there: each attempt gets a clean copy of it, made on the node.
"""

from __future__ import annotations

import asyncio
import itertools
import os
from collections.abc import Collection, Sequence
from pathlib import PurePosixPath

from muster.agent.transfer import copies
from muster.agent.transfer.tree import holds as tree_holds
from muster.agent.transfer.tree import places as tree_places
from muster.core.codec import digest
from muster.core.errors import HostError, MusterError
from muster.core.manifest import Run
from muster.core.shell import fill_slots
from muster.core.text import count
from muster.engine.inputs.archive import Tree
from muster.engine.inputs.staging import Staged, Staging
from muster.engine.inputs.tracker import Tracker
from muster.engine.storage import Layout
from muster.engine.untouched import Untouched
from muster.fleet.fleet import fan_out, on_all
from muster.fleet.node import Node
from muster.transfer.files.copy import copy_listing
from muster.transfer.files.diff import Options, Synced
from muster.transfer.relay.payload import TransferContext


class CodeSync:
    def __init__(self, tracker: Tracker) -> None:
        self.staging = Staging(tracker)
        self.untouched = Untouched()
        self._turn = asyncio.Lock()  # of runs side by side, the second may find the work done

    async def stage(self, run: Run, tree: Tree, added: Collection[str], node: Node) -> Staged:
        """`added` are the files that came after the code was frozen. Raises HostError."""
        async with self._turn:
            try:
                if run.sync:
                    return await asyncio.to_thread(self.staging.for_sync, run, tree, added)
                return await asyncio.to_thread(self.staging.for_copy, tree)
            except MusterError as error:
                problem = "cannot get the code"
                raise HostError(node.name, problem, str(error), "environment") from None

    async def ship(
        self,
        run: Run,
        staged: Staged,
        nodes: Sequence[Node],
        layout: Layout,
        dest: str,
        setting: TransferContext,
    ) -> list[Node]:
        """Make `dest` a copy of the code. Gives the nodes that wrote it, each for those that share
        it. Raises HostError."""
        async with self._turn:
            if run.sync and run.sync.dest:
                return await _to_workdir(staged, nodes, dest, setting)
            held = await _hold(nodes, staged.listing.version, code_folder(run, layout))
            try:
                writers = await _send(staged, nodes, held, Options(prune=True), setting)
                await on_all(node.call(copies.clone, source=held, dest=dest) for node in writers)
            finally:
                await fan_out(node.call(tree_holds.release, dest=held) for node in nodes)
            return writers


def code_folder(run: Run, layout: Layout) -> str:
    """Where Muster keeps its copies of this run's code."""
    root, paths = (run.sync.root, run.sync.paths) if run.sync else (run.workdir, ())
    name = os.path.basename(root).partition("\0")[0]
    return f"{layout.storage}/.muster/code/{name}-{digest([root, paths])[:6]}"


def named_copy(run: Run, layout: Layout) -> str | None:
    """The `workdir` into which `sync` copies."""
    paths = {"run_dir": layout.run_dir, "hostfile": f"{layout.attempt_dir}/hostfile"}
    return fill_slots(run.sync.dest, paths) if run.sync and run.sync.dest else None


async def _hold(nodes: Sequence[Node], version: str, folder: str) -> str:
    """The first of the numbered folders that no other controller is filling with other code."""
    for dest in (f"{folder}/{number}" for number in itertools.count()):
        if all(await on_all(n.call(tree_holds.take, dest=dest, version=version) for n in nodes)):
            break
        await fan_out(node.call(tree_holds.release, dest=dest) for node in nodes)
    return dest


async def _send(
    staged: Staged, nodes: Sequence[Node], dest: str, options: Options, setting: TransferContext
) -> list[Node]:
    outcomes = await copy_listing(nodes, staged.listing, dest, options, setting)
    done: dict[str, Synced] = {}
    for name, outcome in outcomes.items():
        if isinstance(outcome, HostError):
            raise outcome
        done[name] = outcome
    if files := max(one.files for one in done.values()):
        place = PurePosixPath(dest).parent if options.prune else dest
        setting.note(f"Copied {count(files, 'file')} to {place}.")
    return [node for node in nodes if not done[node.name].through]


async def _to_workdir(
    staged: Staged, nodes: Sequence[Node], dest: str, setting: TransferContext
) -> list[Node]:
    """The folder is the user's, so what was edited there is kept, and only what Muster put there
    is ever removed."""
    sent = staged.fingerprints
    found = await on_all(node.call(copies.save_edits, dest=dest, coming=sent) for node in nodes)
    gone = sorted({name for _, _, names in found for name in names})
    for node in nodes if gone else ():
        if job := await node.call(tree_places.job_in, path=dest):
            problem = f"has a running job that uses {dest} (pid {job['pid']}), so nothing changed"
            raise HostError(
                node.name, problem, "Wait for it, or choose another folder.", "environment"
            )
    writers = await _send(staged, nodes, dest, Options(), setting)
    await on_all(node.call(copies.note_sent, dest=dest, sent=sent, gone=gone) for node in writers)
    for node, (edited, saved, _) in zip(nodes, found, strict=True):
        if node in writers and edited:
            names = ", ".join(edited[:5]) + f" and {len(edited) - 5:,} more" * (len(edited) > 5)
            setting.note(
                f"Warning: `sync` replaced files that were edited in {dest} on "
                f"{node.name}: {names}. The edited ones are kept in {saved}."
            )
    return writers
