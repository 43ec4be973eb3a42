"""Where an attempt's code is: in place while the folder is as it was frozen, or else in a copy."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from muster.agent.probes import inputs as agent_inputs
from muster.agent.transfer import copies
from muster.core.inputs import Inputs, Python
from muster.core.manifest import Run
from muster.core.nodes import at_home
from muster.core.record import RunRecord
from muster.engine.code_sync import code_folder, named_copy
from muster.engine.context import Context
from muster.engine.inputs.archive import Tree, is_frozen
from muster.engine.inputs.changes import Change, listed
from muster.engine.inputs.sources import is_absolute, is_within
from muster.engine.redirect import in_frozen_copy, in_synced_copy, with_imports_from
from muster.engine.storage import Layout
from muster.engine.untouched import PASSED_ON, Copy
from muster.fleet.fleet import fan_out, on_all
from muster.fleet.node import Node
from muster.launch.fetch import collect
from muster.transfer.files.selection import is_private
from muster.transfer.relay.payload import TransferContext

BESIDE_CODE = "beside-code"  # in the run folder
_MISSING = re.compile(r"No such file or directory|FileNotFoundError|ModuleNotFoundError|not exist")


class CodeCopy:
    """One attempt's copy of the frozen code."""

    def __init__(self, context: Context, record: RunRecord, nodes: Sequence[Node]) -> None:
        self.dest = ""
        self.is_own = False  # Muster's, and not a `workdir` of the user's
        self.left_out: list[str] = []  # by `sync`
        self._context, self._record, self._nodes = context, record, nodes
        self._locator = context.tracker.locator
        self._held: set[str] = set()  # the paths of its files and folders
        self._root = "/"  # what it is a copy of
        self._linked: list[Node] = []
        self._at_first: dict[Node, dict[str, str]] = {}  # the stamps, where it goes with the nodes
        self._lasting: Copy | None = None  # if it may go on to serve another attempt
        self._as_made: list[str] = []  # its state on each node

    async def make(
        self,
        run: Run,
        inputs: Inputs,
        edits: Sequence[Change],
        layout: Layout,
        setting: TransferContext,
    ) -> Run:
        """`run` as it is to run there. Raises HostError."""
        context, nodes, locator = self._context, self._nodes, self._locator
        keys = [k for k in inputs.trees if k.startswith("sync ")] if run.sync else inputs.trees
        tree = context.tracker.archive.merged(
            inputs.trees[key] for key in keys if key not in inputs.unseen
        )
        tree, added = tree or Tree(), {change.name for change in edits if change.how == "new"}
        staged = await context.code_sync.stage(run, tree, added, nodes[0])
        named = named_copy(run, layout)
        dest = named or self._own_folder(run, layout, staged.listing.version)
        writers = await context.code_sync.ship(run, staged, nodes, layout, dest, setting)
        if self._lasting:
            self._as_made = await on_all(node.call(copies.state, dest) for node in nodes)
        self.dest, self.left_out = dest, staged.left_out
        self._root = run.sync.root if run.sync else "/"
        self._held = {*staged.listing.paths, *staged.listing.folders}
        if private := [name for name in staged.left_out if is_private(f"{self._root}/{name}")]:
            context.note_once(
                f"Not copied, since they may hold secrets: {', '.join(private[:5])}. "
                "To send one, name it in the list under `sync`."
            )
        self.is_own = not named
        if self.is_own:
            await self._link(writers, added)
        if not layout.lasts:
            self._at_first = await self._stamps(nodes)
        if run.sync:
            return in_synced_copy(run, dest, lambda path: path in self._held or path == ".")
        why = f"{listed(edits)} changed after the command began" if edits else "it began there"
        context.observer.note(
            f"{run.label} runs from the frozen copy of the code, since {why}. "
            f"New files that it writes beside the code go to {self._moved(run.workdir)}."
        )
        data = [locator.path(s.name) for s in locator.reads(run).sources if s.kind == "folder"]
        return in_frozen_copy(run, self._moved, self._moved_code, data)

    async def with_own_imports(self, run: Run, python: Python | None) -> Run:
        """An editable install of the code would lead out of the copy."""
        if not python or not self.dest:
            return run
        found = await self._nodes[0].call(agent_inputs.libraries, path=list(python.path))
        entries = [entry for folder, entry in found if self._moved(folder) != folder]
        moved = [f"{self.dest}/{self._inner(entry)}" for entry in dict.fromkeys(entries)]
        return with_imports_from(run, moved) if moved else run

    def unfrozen(self, run: Run, tree: Tree, edits: Sequence[Change]) -> list[Change]:
        """Those of `edits` that reach the job in spite of the copy."""
        reads = self._locator.reads(run)
        folders = [source.name for source in reads.sources if source.kind in ("folder", "sync")]
        typed = [word for word in reads.text.words if is_absolute(word)]
        live = {self._locator.name(w) for w in typed if run.sync or self._moved_code(w) == w}
        scripts = [os.path.dirname(name) for name in live if name.endswith(".py")]
        redirected = [os.path.dirname(w) for w in typed if self._locator.name(w) not in live]

        def reaches(change: Change) -> bool:
            name = change.name
            if name in live or any(is_within(name, folder) for folder in scripts):
                return True
            if is_absolute(name) and not any(is_within(name, f) for f in (*folders, *redirected)):
                return True
            if change.how == "new":
                return False
            copied = self._inner(self._locator.path(name)) in self._held
            return not (copied and is_frozen(tree.files.get(name, "")))

        return list(filter(reaches, edits))

    def hint(self, said: str) -> str:
        """For a job that failed with these words."""
        if not _MISSING.search(said):
            return ""
        words = set(re.findall(r"[\w.+-]+", said))
        found = [
            path
            for path in self.left_out
            if {PurePosixPath(path).name, PurePosixPath(path).stem} & words
        ]
        if not found:
            return ""
        return (
            f"`sync` left out {found[0]}, as it does with what git ignores and with keys. Name it, "
            f"as in `sync: [., {found[0]}]`, or give its path on the nodes."
        )

    async def has_new_files(self) -> bool:
        if not self.is_own or self._nodes[0].lost:
            return self.is_own
        return not self._held.issuperset(await self._nodes[0].call(copies.stamps, self.dest))

    async def rescue(self, target: Path) -> None:
        """Fetch what the job wrote in a copy that goes with its nodes. Raises HostError."""
        now = await self._stamps([node for node in self._at_first if not node.lost])
        writers: dict[str, tuple[Node, ...]] = {}
        for node, stamps in now.items():
            for name, stamp in stamps.items() - self._at_first[node].items():
                if stamp and "__pycache__" not in name:
                    writers[name] = (*writers.get(name, ()), node)
        for nodes in set(writers.values()):  # the others have the file as it was sent
            names = [glob.escape(name) for name in writers if writers[name] == nodes]
            await collect(dict.fromkeys(nodes, self.dest), names, target)

    async def tidy(self) -> None:
        """Whoever copies the results folder must not be led through the links into all the data."""
        nodes = (node for node in self._linked if not node.lost)
        await fan_out(node.call(copies.unlink_the_rest, dest=self.dest) for node in nodes)

    async def untouched(self) -> Copy | None:
        """When all has ended: this copy, if it can serve another attempt."""
        if not self._as_made:
            return None
        now = await fan_out(node.call(copies.state, self.dest) for node in self._nodes)
        return self._lasting if now == self._as_made else None

    def _own_folder(self, run: Run, layout: Layout, version: str) -> str:
        folder = code_folder(run, layout)
        if not (run.sync and run.preload):
            return f"{folder}/{self._record.id}-{os.urandom(3).hex()}"
        new = Copy(f"{folder}/{PASSED_ON}-{os.urandom(6).hex()}", version, tuple(self._nodes))
        self._lasting = self._context.code_sync.untouched.take(new)
        return self._lasting.dest

    async def _stamps(self, nodes: Sequence[Node]) -> dict[Node, dict[str, str]]:
        found = await on_all(node.call(copies.stamps, self.dest) for node in nodes)
        return dict(zip(nodes, found, strict=True))

    async def _link(self, writers: list[Node], added: set[str]) -> None:
        """To what the run's earlier attempts wrote in their copies, and to the data."""
        new = [PurePosixPath(self._inner(self._locator.path(name))) for name in added]
        written = (self._locator.path(name) for name in self._context.tracker.outputs.own)
        wanted = {str(up) for path in written for up in PurePosixPath(self._inner(path)).parents}
        hidden = {str(one) for path in new for one in (path, *path.parents)} - wanted
        for attempt in reversed(self._record.attempts):
            if (old := attempt.inputs) and old.copy:
                tree = self._context.tracker.tree(old) or Tree()
                code = [
                    self._inner(self._locator.path(name)) for name in (*tree.files, *tree.links)
                ]
                await self._call_link(writers, old.copy, [*code, *hidden])
        if self._root == "/":
            self._linked = writers
            await self._call_link(writers, "/", sorted(hidden))

    async def _call_link(self, nodes: list[Node], source: str, hidden: list[str]) -> None:
        await on_all(node.call(copies.link_the_rest, self.dest, source, hidden) for node in nodes)

    def _inner(self, path: str) -> str:
        return os.path.relpath(path, os.path.realpath(self._root))

    def _moved(self, path: str) -> str:
        if not is_absolute(path) or "\0" in path:
            return path
        inner = self._inner(self._locator.path(self._locator.name(path)))
        return f"{self.dest}/{inner}" if inner in self._held else path

    def _moved_code(self, path: str) -> str:
        """Only a frozen file, or a folder that the command goes into."""
        reads = self._locator.reads(self._record.run)
        moved = at_home(self._moved(path), self._nodes[0].facts.home)
        is_code = os.path.isfile(path) or path in reads.text.folders
        plain = re.fullmatch(r"[\w@%+./-]+", moved) and path not in reads.text.targets
        return moved if is_code and plain else path
