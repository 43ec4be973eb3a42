"""A source's files, as one pass over it found them."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import stat
import zlib
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from muster.core.errors import InputError
from muster.core.sync import Sync
from muster.transfer.files.selection import UNFINISHED, Selection, looks_like_code

_MADE_BY_PYTHON = ("__pycache__/",)
_BATCH = 5000  # entries in one call to a node


@dataclass
class _Folder:
    """Columns, which a node reads much faster than a record for each file."""

    path: str
    mode: int
    mtime: int
    names: list[str] = field(default_factory=list)
    modes: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    mtimes: list[int] = field(default_factory=list)
    links: dict[int, str] = field(default_factory=dict)


class Listing:
    """A file is known everywhere by its index in `paths`."""

    def __init__(
        self,
        root: Path,
        selection: Selection,
        only: Sequence[str] = (".",),
        file: bool = False,
        empty: Sequence[str] = (),
        follow: Container[str] = (),
    ) -> None:
        """`only` are the paths below `root` to list. One that is a link is followed, as are
        those in `follow`. The folders in `empty` are listed even if nothing in them is."""
        self.root, self.selection, self.file = root, selection, file
        self.paths: list[str] = []
        self.sizes: list[int] = []
        self.left_out: list[str] = []
        self.special: list[str] = []  # sockets, pipes and devices
        self.unreadable: dict[str, str] = {}
        self._folders: list[_Folder] = []
        self._follow = follow
        self._first_names: dict[tuple[int, int], str] = {}
        self._only = {"" if path == "." else path for path in only}
        self._goals = self._only | set(empty) - {"."}
        self._on_the_way = {str(up) for path in self._goals for up in Path(path).parents}
        for path in self._only:
            selection.insist_on(path)
        waiting = [("", os.stat(root), "" in self._only)]
        while waiting:
            path, found, whole = waiting.pop()
            try:
                waiting += reversed(self._read_folder(path, found, whole))
            except OSError as error:
                self.unreadable[path] = error.strerror or str(error)

    @property
    def source(self) -> Path:
        return self.root / self.paths[0] if self.file and self.paths else self.root

    @functools.cached_property
    def batches(self) -> list[bytes]:
        """What `tree.compare` takes."""
        batches: list[list[object]] = [[]]
        room = _BATCH
        for f in self._folders:
            if room <= 0:
                batches.append([])
                room = _BATCH
            row = [f.path, f.mode, f.mtime, "/".join(f.names), f.modes, f.sizes, f.mtimes, f.links]
            batches[-1].append(row)
            room -= len(f.names) + 1
        return [zlib.compress(json.dumps(b, separators=(",", ":")).encode(), 1) for b in batches]

    @functools.cached_property
    def version(self) -> str:
        """It changes when a file does, but not when a link is made again."""
        files = []
        for f in self._folders:
            times = [time for at, time in enumerate(f.mtimes) if at not in f.links]
            files.append((f.path, f.names, f.modes, f.sizes, times, f.links))
        return hashlib.sha256(json.dumps(files).encode()).hexdigest()[:16]

    @property
    def folders(self) -> list[str]:
        return [folder.path for folder in self._folders if folder.path]

    def protects(self, extra: str) -> bool:
        """Whether a node's path is absent from the listing only because it is left out."""
        return os.path.lexists(self.root / extra) or self.leaves_out(extra)

    def leaves_out(self, extra: str) -> bool:
        """For a node's path, which ends with a slash if it is a folder."""
        folder, slash, name = extra.removesuffix("/").rpartition("/")
        unfinished = name.startswith(UNFINISHED)
        return not unfinished and self.selection.leaves_out(folder + slash, name, extra[-1] == "/")

    def _read_folder(
        self, path: str, own: os.stat_result, whole: bool
    ) -> list[tuple[str, os.stat_result, bool]]:
        lead, below = f"{path}/" if path else "", []
        choosy = not self.selection.takes_all
        descriptor = os.open(self.root / path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            names = sorted(os.listdir(descriptor)) if whole else self._names_towards(lead)
            self._folders.append(folder := _Folder(path, own.st_mode, own.st_mtime_ns))
            for name in names:
                full = lead + name
                named = full in self._goals or full in self._on_the_way
                try:
                    found = os.stat(
                        name, dir_fd=descriptor, follow_symlinks=named or full in self._follow
                    )
                except FileNotFoundError:
                    continue
                is_folder = stat.S_ISDIR(found.st_mode)
                if choosy and not named and self.selection.leaves_out(lead, name, is_folder):
                    self.left_out.append(full)
                elif is_folder:
                    below.append((full, found, whole or full in self._only))
                elif stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode):
                    if len(folder.names) == _BATCH:
                        self._folders.append(folder := _Folder(path, own.st_mode, own.st_mtime_ns))
                    self._add(folder, name, full, found)
                else:
                    self.special.append(full)
        finally:
            os.close(descriptor)
        return below

    def _names_towards(self, lead: str) -> list[str]:
        ahead = (path[len(lead) :] for path in self._goals if path.startswith(lead))
        return sorted({path.partition("/")[0] for path in ahead})

    def _add(self, folder: _Folder, name: str, path: str, found: os.stat_result) -> None:
        if stat.S_ISLNK(found.st_mode):
            folder.links[len(folder.names)] = os.readlink(self.root / path)
        elif found.st_nlink > 1:
            first = self._first_names.setdefault((found.st_dev, found.st_ino), path)
            if first != path:
                folder.links[len(folder.names)] = first
        folder.names.append(name)
        folder.modes.append(found.st_mode)
        folder.sizes.append(found.st_size)
        folder.mtimes.append(found.st_mtime_ns)
        self.paths.append(path)
        self.sizes.append(found.st_size)


def check_source(source: Path) -> None:
    """Raises InputError, so that no host is touched for a source that cannot be copied."""
    try:
        mode = os.stat(source).st_mode
    except FileNotFoundError:
        raise InputError(f"the source {source} does not exist. Check the path.") from None
    except OSError as error:
        raise InputError(f"cannot read the source {source}: {error.strerror}.") from None
    if not (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
        raise InputError(f"the source {source} is neither a file nor a folder.")
    if not os.access(source, os.R_OK | os.X_OK if stat.S_ISDIR(mode) else os.R_OK):
        raise InputError(f"cannot read the source {source}: Permission denied.")


def list_source(source: Path, everything: bool = False, skip: Sequence[str] = ()) -> Listing:
    """A file or a folder, as `muster sync` takes it. Raises InputError."""
    check_source(source)
    if not source.is_dir():
        return Listing(source.parent, Selection(source.parent, False), [source.name], file=True)
    code = not everything and looks_like_code(source)
    return Listing(source, Selection(source, code, skip, keys=everything))


def list_code(sync: Sync) -> Listing:
    """An experiment's `sync:`. Raises InputError."""
    root = Path(sync.root)
    for path in sync.paths:
        check_source(root / path)
    return Listing(root, code_selection(sync), sync.paths, empty=[sync.inside])


def code_selection(sync: Sync) -> Selection:
    selection = Selection(Path(sync.root), True, _MADE_BY_PYTHON, environments=False, keys=False)
    for path in sync.paths:
        selection.insist_on("" if path == "." else path)
    return selection
