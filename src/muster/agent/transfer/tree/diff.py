"""A node's side of a sync: what differs from the controller's listing, and the steps around the
stream that brings the files (see tree_writer)."""

import contextlib
import errno
import json
import operator
import os
import stat
from typing import Any, Dict, List, NamedTuple, Optional, Set, Tuple

from muster.agent.runtime import native
from muster.agent.transfer.tree import paths as tree_paths
from muster.agent.transfer.tree.paths import PART, inside, naming, part_name

RESUME_FROM = 1 << 20
# File systems keep times this finely, in nanoseconds. Lustre keeps whole seconds.
_GRAINS = (1, 100, 10**3, 10**6, 10**9)
_COLUMNS = [operator.attrgetter(name) for name in ("st_mode", "st_size", "st_mtime_ns")]


class Entry(NamedTuple):
    folder: bytes
    name: bytes
    mode: int
    size: int
    mtime: int
    link: Optional[bytes]  # a symbolic link's text, or the path of a hard link's first name

    @property
    def path(self) -> bytes:
        return os.path.join(self.folder, self.name)


class Copy:
    def __init__(self, dest: str, file: bool, delete: bool, checksum: bool) -> None:
        self.root, self.rename = native.path(dest), b""
        if file and not dest.endswith("/") and not os.path.isdir(self.root):
            self.root, self.rename = os.path.split(self.root)
        self.file, self.delete, self.checksum = file, delete, checksum
        self.count = 0
        self.folders: Dict[bytes, Tuple[int, int]] = {}  # mode and time
        self.names: Dict[bytes, List[bytes]] = {}
        self.wanted: Dict[int, Entry] = {}
        self.replaced: Set[int] = set()  # those in `wanted` that take something's place
        self.doubtful: Dict[int, Entry] = {}  # only their content can tell
        self.retouch: List[Entry] = []
        self.links: List[Entry] = []  # all the hard ones, and the symbolic ones that differ
        self.in_the_way: Set[bytes] = set()  # folders, not empty, whose names files are to have
        self.other_changes = self.other_replacements = 0
        self.untidy = False  # some folder needs `finish`

    def compare_folder(self, path: bytes, mode: int, mtime: int, *columns: Any) -> None:
        joined, modes, sizes, mtimes, links = columns
        names = [self.rename] if self.rename else native.fsencode(joined).split(b"/")[: len(modes)]
        tree_paths.check(names)
        folder = self._open(path, mode, mtime)
        self.names.setdefault(path, []).extend(names)
        first, quick, lstat = self.count, not self.checksum, os.lstat
        self.count += len(names)
        try:
            if quick and not links and _all_agree(folder, names, [modes, sizes, mtimes]):
                return
            for at, name in enumerate(names):
                try:
                    found = None if folder is None else lstat(name, dir_fd=folder)
                except FileNotFoundError:
                    found = None
                link = links.get(str(at)) if links else None
                if (
                    found
                    and found.st_mtime_ns == mtimes[at]
                    and found.st_size == sizes[at]
                    and found.st_mode == modes[at]
                    and quick
                    and link is None
                ):
                    continue
                link = None if link is None else native.fsencode(link)
                entry = Entry(path, name, modes[at], sizes[at], mtimes[at], link)
                self._note(first + at, entry, found, folder)
        finally:
            if folder is not None:
                os.close(folder)

    def _open(self, path: bytes, mode: int, mtime: int) -> Optional[int]:
        """A long folder comes in several parts. The destination's own mode is left alone."""
        new = path not in self.folders
        self.folders[path] = mode, mtime
        try:
            folder = tree_paths.open_folder(self.root, path)
        except OSError as error:
            if error.errno not in tree_paths.ABSENT or (not path and error.errno != errno.ENOENT):
                raise
            self.other_changes += new and not self.file
            self.other_replacements += error.errno != errno.ENOENT
            self.untidy = True
            return None
        found = os.fstat(folder)
        if path and (found.st_mode ^ mode) & 0o1777 and found.st_uid == os.getuid():
            self.other_changes += new
            self.untidy = True
        self.untidy = self.untidy or not same_time(found.st_mtime_ns, mtime)
        return folder

    def _note(
        self, index: int, entry: Entry, found: Optional[os.stat_result], folder: Optional[int]
    ) -> None:
        is_folder = found and stat.S_ISDIR(found.st_mode)
        if is_folder and os.listdir(os.path.join(self.root, entry.path)):
            if not self.delete:
                name = native.fsdecode(entry.name)
                problem = f"The file {name} cannot take the place of a folder without --delete, in"
                raise OSError(errno.EISDIR, problem)
            self.in_the_way.add(entry.path)
        if entry.link is not None:
            same = found is not None and self._is_linked(entry, found, folder)
            self.other_changes += not same
            self.other_replacements += bool(found and not same)
            if not same or stat.S_ISREG(entry.mode):
                self.links.append(entry)
        elif not found:
            self.wanted[index] = entry
        elif not stat.S_ISREG(found.st_mode) or found.st_size != entry.size:
            self.replace(index, entry)
        elif self.checksum or not same_time(found.st_mtime_ns, entry.mtime):
            self.doubtful[index] = entry
        else:
            self.same_content(index, entry, found)

    def same_content(self, index: int, entry: Entry, found: os.stat_result) -> None:
        if found.st_mode == entry.mode and same_time(found.st_mtime_ns, entry.mtime):
            return
        if found.st_nlink > 1:  # its other names may be outside the copy, as a backup's are
            self.replace(index, entry)
        else:
            self.retouch.append(entry)

    def replace(self, index: int, entry: Entry) -> None:
        self.wanted[index] = entry
        self.replaced.add(index)

    def _is_linked(self, entry: Entry, found: os.stat_result, folder: Optional[int]) -> bool:
        assert entry.link is not None
        try:
            if stat.S_ISLNK(entry.mode):
                return os.readlink(entry.name, dir_fd=folder) == entry.link
            return os.path.samestat(found, os.lstat(os.path.join(self.root, entry.link)))
        except OSError:
            return False

    def make_root(self) -> None:
        if not os.path.isdir(self.root):
            os.makedirs(self.root, exist_ok=True)
            if not self.file:
                os.chmod(self.root, self.folders[b""][0] & 0o1777 | 0o700)


copies: Dict[str, Copy] = {}


def _all_agree(folder: Optional[int], names: List[bytes], columns: List[List[int]]) -> bool:
    """The usual case, with the loops left to C."""
    try:
        found = [] if folder is None else [os.lstat(name, dir_fd=folder) for name in names]
    except FileNotFoundError:
        return False
    return [list(map(field, found)) for field in _COLUMNS] == columns


def same_time(found: int, wanted: int) -> bool:
    return any(found == wanted - wanted % grain for grain in _GRAINS)


def begin(key: str, dest: str, file: bool, delete: bool, checksum: bool) -> None:
    copies[key] = Copy(dest, file, delete, checksum)


def compare(key: str, data: bytes) -> List[int]:
    """Take the next part of the listing. Returns the files that only their content can decide."""
    import zlib

    copy = copies[key]
    first = copy.count
    for path, *rest in json.loads(zlib.decompress(data).decode()):
        with naming(copy.root, native.fsencode(path)):
            copy.compare_folder(native.fsencode(path), *rest)
    return [index for index in copy.doubtful if index >= first]


def digests(key: str, indices: List[int]) -> List[str]:
    from muster.agent.transfer.tree.writer import file_digest

    copy = copies[key]
    return [file_digest(os.path.join(copy.root, copy.doubtful[i].path)) for i in indices]


def settle(key: str, indices: List[int], same: List[bool]) -> None:
    """Decide the doubtful files."""
    copy = copies[key]
    for index, equal in zip(indices, same):
        entry = copy.doubtful.pop(index)
        if equal:
            copy.same_content(index, entry, os.lstat(os.path.join(copy.root, entry.path)))
        else:
            copy.replace(index, entry)


def differences(key: str, extras: bool) -> Dict[str, Any]:
    """`extras` are the paths that the listing lacks, with a slash after each folder."""
    copy = copies[key]
    return {
        "files": len(copy.wanted),
        "bytes": sum(entry.size for entry in copy.wanted.values()),
        "replaced": len(copy.replaced) + copy.other_replacements,
        "other": copy.other_changes + len(copy.retouch),
        "extras": _extras(copy, copy.names) if extras and not copy.file else [],
        "in_the_way": [native.fsdecode(path) + "/" for path in copy.in_the_way if extras],
    }


def contents(key: str, folders: List[str]) -> List[str]:
    """The `extras` in folders that are themselves extra."""
    return _extras(copies[key], {native.fsencode(path.rstrip("/")): [] for path in folders})


def _extras(copy: Copy, known: Dict[bytes, List[bytes]]) -> List[str]:
    extras = []
    for path, names in known.items():
        with contextlib.suppress(OSError), inside(copy.root, path) as folder:
            for name in set(map(os.fsencode, os.listdir(folder))).difference(names):
                extra = os.path.join(path, name)
                if extra not in copy.folders:
                    is_folder = stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode)
                    extras.append(native.fsdecode(extra) + "/" * is_folder)
    return extras


def wanted(key: str) -> List[List[int]]:
    """Each file that is still to come, with the size of what an earlier try left of it."""
    from muster.agent.transfer.tree.writer import resumable

    copy = copies[key]
    entries = list(copy.wanted.items())
    # One look at each folder, since a try at each file takes minutes on a cluster's file system.
    folders = {entry.folder for _, entry in entries if entry.size > RESUME_FROM}
    parts = {path: _parts_in(copy.root, path) for path in folders}

    def begun(entry: Entry) -> bool:
        names = parts.get(entry.folder)
        return bool(names and entry.size > RESUME_FROM and part_name(entry.name) in names)

    return [[index, resumable(copy.root, entry) if begun(entry) else 0] for index, entry in entries]


def _parts_in(root: bytes, path: bytes) -> Set[bytes]:
    with contextlib.suppress(OSError), inside(root, path) as folder:
        return {name for name in map(os.fsencode, os.listdir(folder)) if name.startswith(PART)}
    return set()
