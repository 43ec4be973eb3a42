"""Writes the files of a relayed stream. Each gets its name once its SHA-256 has matched."""

import contextlib
import errno
import fcntl
import hashlib
import os
import stat
import struct
from typing import Any, Callable, Optional

from muster.agent.transfer.relay.packets import Sink
from muster.agent.transfer.tree import diff as tree
from muster.agent.transfer.tree import paths as tree_paths

# The kind, the file's index in the listing, a number, and the length of the body.
RECORD = struct.Struct(">BIqI")
# The number is the offset where a file's data start for OPEN, and its time for CLOSE, whose body
# is the digest. A file that is opened and never closed could not be read to its end.
# For DATA it is 1 where the bytes are zeros that a sparse file need not store.
OPEN, DATA, CLOSE = range(3)
_BLOCK = 1 << 20


def file_digest(path: bytes, give_up: Callable[[], bool] = bool) -> str:
    """Empty if the file cannot be read."""
    digest = hashlib.sha256()
    try:
        with open(path, "rb") as file:
            for block in iter(lambda: file.read(_BLOCK), b""):
                if give_up():
                    return ""
                digest.update(block)
    except OSError:
        return ""
    return digest.hexdigest()


def resumable(root: bytes, entry: tree.Entry) -> int:
    with contextlib.suppress(OSError), tree_paths.inside(root, entry.folder) as folder:
        part = _claim(folder, tree_paths.part_name(entry.name), 0)
        if part is not None:
            size = os.fstat(part).st_size
            os.close(part)
            return size if size <= entry.size else 0
    return 0


def _claim(folder: int, name: bytes, flags: int) -> Optional[int]:
    """The unfinished file, unless another sync is writing it or it is not a file of its own."""
    try:
        part = os.open(name, os.O_RDWR | os.O_NOFOLLOW | flags, 0o600, dir_fd=folder)
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.EISDIR, errno.EACCES):
            return None
        raise
    try:
        try:
            fcntl.flock(part, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):  # others mean that there are no locks
                raise
        found = os.lstat(name, dir_fd=folder)
        alone = stat.S_ISREG(found.st_mode) and found.st_nlink == 1
        if alone and os.path.samestat(found, os.fstat(part)):
            return part
    except OSError:
        pass
    os.close(part)
    return None


class Writer(Sink):
    """A file that does not arrive whole and right stays in `Copy.wanted`, for the next round."""

    def __init__(self, key: str) -> None:
        super().__init__()
        self._copy = tree.copies[key]
        self._folder = -1
        self._folder_path: Optional[bytes] = None
        self._file, self._index = -1, -1
        self._name = b""
        self._digest: Any = None
        self._worth_keeping = False

    def write(self, piece: bytes) -> None:
        view, at = memoryview(piece), 0
        while at < len(view):
            kind, index, number, size = RECORD.unpack_from(view, at)
            at += RECORD.size + size
            entry = self._copy.wanted.get(index)
            if not entry:
                continue
            try:
                if kind == OPEN:
                    self._open(index, entry, number)
                elif index == self._index and kind == DATA:
                    self._append(view[at - size : at], hole=bool(number))
                elif index == self._index:
                    self._complete(entry, number, bytes(view[at - size : at]))
            except OSError as error:
                self._leave(keep=False)  # on a full disk, the space is what is needed most
                error.filename = os.path.join(self._copy.root, entry.path)
                raise

    def close(self) -> None:
        self._leave(self._worth_keeping)
        self._leave_folder()

    def _open(self, index: int, entry: tree.Entry, offset: int) -> None:
        self._leave(keep=False)
        if entry.folder != self._folder_path:
            self._leave_folder()
            self._copy.make_root()
            self._copy.untidy = True
            self._folder = tree_paths.open_folder(self._copy.root, entry.folder, make=True)
            self._folder_path = entry.folder
        self._name = tree_paths.part_name(entry.name)
        file = _claim(self._folder, self._name, os.O_CREAT)
        self._worth_keeping = file is not None and entry.size > tree.RESUME_FROM
        if file is None:
            self._name = tree_paths.part_name(os.urandom(16))
            flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
            file = os.open(self._name, flags, 0o600, dir_fd=self._folder)
        self._file, self._index, self._digest = file, index, hashlib.sha256()
        if os.fstat(file).st_size > offset:
            os.ftruncate(file, offset)
        for block in iter(lambda: os.read(self._file, _BLOCK), b"") if offset else ():
            self._digest.update(block)
            self.steps += 1

    def _append(self, data: memoryview, hole: bool) -> None:
        self._digest.update(data)
        if hole:
            os.ftruncate(self._file, os.lseek(self._file, len(data), os.SEEK_CUR))
            return
        while data:
            data = data[os.write(self._file, data) :]

    def _complete(self, entry: tree.Entry, mtime: int, digest: bytes) -> None:
        if digest != self._digest.digest():
            self._leave(keep=False)
            return
        os.close(os.dup(self._file))  # NFS tells of a full disk only when a file is closed
        os.fchmod(self._file, stat.S_IMODE(entry.mode))
        os.utime(self._file, ns=(mtime, mtime))
        tree_paths.put_in_place(self._folder, self._name, entry.name)
        del self._copy.wanted[self._index]
        self._leave(keep=True)

    def _leave(self, keep: bool) -> None:
        if self._file >= 0:
            with contextlib.suppress(OSError):
                if not keep:
                    os.unlink(self._name, dir_fd=self._folder)
            with contextlib.suppress(OSError):
                os.close(self._file)
        self._file = self._index = -1

    def _leave_folder(self) -> None:
        if self._folder >= 0:
            os.close(self._folder)
        self._folder, self._folder_path = -1, None
