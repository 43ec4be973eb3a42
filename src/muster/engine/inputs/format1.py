"""The digest of the code that stored format 1 has in place of a run's inputs."""

from __future__ import annotations

import hashlib
import itertools
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from muster.core.codec import digest
from muster.core.git import git, listed_files, repository_of
from muster.core.manifest import Manifest, Run
from muster.core.record import Code, RunRecord
from muster.store.markers import LOCK

_WORKLOADS = "workloads-82943d58198658ef.zip"  # of the release that wrote it
_SCRIPTS = (".py", ".sh")
_SCRIPT_PATTERNS = tuple(f"*{suffix}" for suffix in _SCRIPTS)
_CROWDED = 200  # a folder with more entries holds data, and is not searched for checkouts
_LARGE = 16 << 20  # a tracked data set is known by its size and time, and not read
_NOT_CODE = frozenset({LOCK, "pyvenv.cfg", "conda-meta"})  # what marks such a folder


class CodeReader:
    """Code is what git tracks, and the folder's .py and .sh files that git does not know yet.
    The files that describe the experiment are left out: what matters in them is in the run's id."""

    def __init__(self, manifest: Manifest) -> None:
        self._folder = Path(manifest.source).parent
        self._inputs = {os.path.realpath(path) for path in manifest.inputs}
        self._codes: dict[object, Code] = {}
        self._hashes: dict[tuple[str, int, int, int], str] = {}

    def is_unchanged(self, record: RunRecord) -> bool:
        """A checkout that has appeared since is no change: a run's own steps may have cloned it."""
        run, old = record.run, record.code
        if (key := (run.workdir, run.sync, run.uses_workloads)) not in self._codes:
            self._codes[key] = self._read(run)
        now = self._codes[key]
        return bool(
            old and old.digest == now.digest and old.checkouts.items() <= now.checkouts.items()
        )

    def _read(self, run: Run) -> Code:
        folders = [self._folder]
        # A `workdir` that is here as well holds the code that really runs.
        workdir = Path(os.path.expanduser(run.workdir) if run.workdir[:2] == "~/" else run.workdir)
        if run.sync:
            named = (Path(run.sync.root, path) for path in run.sync.paths)
            outside = {
                p if p.is_dir() else p.parent for p in named if self._folder not in p.parents
            }
            folders[:0] = sorted(outside - {self._folder})
        elif workdir.is_absolute() and workdir != self._folder and os.path.isdir(workdir):
            folders.append(workdir)
        files = [self._contents(folder.resolve()) for folder in folders]
        built_in = _WORKLOADS if run.uses_workloads else ""
        return Code(digest([files, built_in])[:16], checkouts=self._checkouts(folders))

    def _checkouts(self, folders: list[Path]) -> dict[str, str]:
        """A framework that is cloned or linked in is code, though the folder's git ignores it."""
        found: dict[str, str] = {}
        for folder in folders:
            for checkout in _possible_checkouts(folder):
                names = listed_files(checkout, "--", *_SCRIPT_PATTERNS) or ()
                if files := {name: self._hash(str(checkout / name)) for name in names}:
                    place = str(checkout.relative_to(folder))
                    found[place] = digest([found.get(place), files])[:16]
        return found

    def _contents(self, folder: Path) -> dict[str, str]:
        results: dict[str, bool] = {}

        def in_results(path: str) -> bool:
            parent = os.path.dirname(path)
            if parent not in results:
                above = parent != path and not folder.is_relative_to(parent)
                marked = any(os.path.exists(os.path.join(parent, mark)) for mark in _NOT_CODE)
                results[parent] = above and (marked or in_results(parent))
            return results[parent]

        paths = (os.path.normpath(folder / name) for name in _code_files(folder))
        return {
            os.path.relpath(path, folder): content
            for path in paths
            if path not in self._inputs and not in_results(path) and (content := self._hash(path))
        }

    def _hash(self, path: str) -> str:
        try:
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):
                return ""
            if status.st_size > _LARGE:
                return f"{status.st_size} {status.st_mtime_ns}"
            key = (path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            if key not in self._hashes:
                self._hashes[key] = hashlib.sha256(Path(path).read_bytes()).hexdigest()
            return self._hashes[key]
        except OSError:
            return ""


def _possible_checkouts(folder: Path, below: bool = False) -> Iterator[Path]:
    """Clones and links to folders, at the top and one level down, as in third_party/NAME."""
    try:
        with os.scandir(folder) as listing:
            entries = list(itertools.islice(listing, _CROWDED + 1 if below else None))
    except OSError:
        return
    if below and (len(entries) > _CROWDED or any(entry.name in _NOT_CODE for entry in entries)):
        return
    for entry in entries:
        path = entry.path
        # The listing tells a plain file with no further question to a slow file system.
        if entry.name[0] == "." or entry.is_file(follow_symlinks=False) or not os.path.isdir(path):
            continue
        if os.path.lexists(os.path.join(path, ".git")):
            yield Path(path)
        elif os.path.islink(path):
            if repository_of(Path(path)):
                yield Path(path)
        elif not below:
            yield from _possible_checkouts(Path(path), below=True)


def _code_files(folder: Path) -> Iterator[str]:
    tracked = listed_files(folder, "--recurse-submodules", "--", ":/")
    if tracked is not None:
        yield from tracked
        if git(folder, "check-ignore", "-q", ".") is None:
            untracked = ("--others", "--exclude-standard", "--", *_SCRIPT_PATTERNS)
            yield from listed_files(folder, *untracked) or ()
            return
    for parent, folders, names in os.walk(folder):
        if parent != str(folder) and not _NOT_CODE.isdisjoint([*names, *folders]):
            folders.clear()
            continue
        folders[:] = [
            name for name in folders if not name.startswith(".") and name != "node_modules"
        ]
        yield from (os.path.join(parent, name) for name in names if name.endswith(_SCRIPTS))
