"""The experiment's `sync:`: a copy of the code on a run's nodes, which stays as it is meanwhile.

Muster keeps numbered copies under `storage`. A run takes the first that is free or already holds
its version of the code, so only what has changed travels, and never into a copy that is in use.
"""

from __future__ import annotations

import asyncio
import dataclasses
import itertools
import os
from collections.abc import Sequence
from typing import Any

from muster.agent import tree_holds
from muster.core.codec import digest
from muster.core.environment import Environment
from muster.core.errors import HostError, InputError
from muster.core.manifest import Run
from muster.core.nodes import normal_path
from muster.core.shell import fill_slots
from muster.core.sync import Sync
from muster.core.text import count
from muster.experiment.storage import Layout
from muster.fleet.fleet import fan_out, on_all
from muster.fleet.node import Node
from muster.provision.relay.cargo import Setting
from muster.provision.sync.copy import Options, Synced, copy_listing
from muster.provision.sync.listing import Listing, list_code


class Shipping:
    def __init__(self) -> None:
        self._held: dict[Node, str] = {}
        self._releasing: list[asyncio.Task[Any]] = []
        self._turn = asyncio.Lock()  # of runs side by side, the second may find the work done

    async def ship(self, run: Run, nodes: Sequence[Node], layout: Layout, setting: Setting) -> Run:
        """`run` as it is to run in the copy, which is held until `release`. Raises HostError."""
        if not run.sync:
            return run
        async with self._turn:
            try:
                listing = await asyncio.to_thread(list_code, run.sync)
            except InputError as error:
                problem = "cannot get the code"
                raise HostError(nodes[0].name, problem, str(error), "environment") from None
            dest = _named_copy(run.sync, layout) or await self._hold(
                nodes, listing, run.sync, layout
            )
            options = Options(prune=not run.sync.dest)
            outcomes = await copy_listing(nodes, listing, dest, options, setting)
        for outcome in outcomes.values():
            if isinstance(outcome, HostError):
                raise outcome
        if files := max(o.files for o in outcomes.values() if isinstance(o, Synced)):
            setting.note(f"Copied {count(files, 'file')} to {dest}.")
        return _moved(run, run.sync, dest, listing)

    def release(self, nodes: Sequence[Node]) -> None:
        """Nobody waits for it: a hold that cannot be released ends with its agent."""
        held = {node: self._held.pop(node) for node in nodes if node in self._held}
        calls = (node.call(tree_holds.release, dest=dest) for node, dest in held.items())
        self._releasing = [task for task in self._releasing if not task.done()]
        self._releasing.append(asyncio.ensure_future(fan_out(calls)))

    async def _hold(
        self, nodes: Sequence[Node], listing: Listing, sync: Sync, layout: Layout
    ) -> str:
        if self._releasing:
            await asyncio.wait(self._releasing, timeout=2)
        numbers = itertools.count()
        while True:
            dest = _own_copy(sync, layout, next(numbers))
            self._held.update(dict.fromkeys(nodes, dest))
            calls = (n.call(tree_holds.take, dest=dest, version=listing.version) for n in nodes)
            if all(await on_all(calls)):
                return dest
            self.release(nodes)


def planned(run: Run, layout: Layout) -> Run:
    """What `ship` would return if the first copy were free."""
    if not run.sync:
        return run
    dest = _named_copy(run.sync, layout) or _own_copy(run.sync, layout, 0)
    return _moved(run, run.sync, dest, None)


def _named_copy(sync: Sync, layout: Layout) -> str | None:
    paths = {"run_dir": layout.run_dir, "hostfile": f"{layout.attempt_dir}/hostfile"}
    return sync.dest and fill_slots(sync.dest, paths)


def _own_copy(sync: Sync, layout: Layout, number: int) -> str:
    name = f"{os.path.basename(sync.root)}-{digest([sync.root, sync.paths])[:6]}"
    return f"{layout.storage}/.muster/code/{name}/{number}"


def _moved(run: Run, sync: Sync, dest: str, listing: Listing | None) -> Run:
    """Paths that the files name beside themselves, such as `./src`, lead into the copy."""

    def moved(path: str, made_there: bool = False) -> str:
        inner = os.path.relpath(path, sync.root) if os.path.isabs(path) else ".."
        if inner.partition("/")[0] == "..":
            return path
        copied = (listing or list_code(sync)).holds(inner)
        if copied or (made_there and not os.path.lexists(path)):
            return normal_path(f"{dest}/{inner}")
        return path

    def layer(one: Environment) -> Environment:
        changes = tuple(
            dataclasses.replace(change, value=moved(change.value))
            if change.action in ("prepend", "append")
            else change
            for change in one.env
        )
        # A `before` step may be about to make the Python environment.
        conda, venv = moved(one.conda, True), moved(one.venv, True)
        return dataclasses.replace(one, env=changes, conda=conda, venv=venv)

    container = run.container
    if container:
        mounts = tuple(dataclasses.replace(m, source=moved(m.source)) for m in container.mounts)
        container = dataclasses.replace(container, image=moved(container.image), mounts=mounts)
    return dataclasses.replace(
        run,
        workdir=normal_path(f"{dest}/{sync.inside}"),
        environment=tuple(map(layer, run.environment)),
        container=container,
    )
