"""Paths below a copy's destination. No link there is ever followed, so none can lead outside."""

import contextlib
import errno
import os
import stat
from typing import Iterator, List

PART = b".muster-part-"
_FOLDER = os.O_RDONLY | os.O_DIRECTORY
ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


def parts(path: bytes) -> List[bytes]:
    names = path.split(b"/") if path else []
    check(names)
    return names


def check(names: List[bytes]) -> None:
    if not {b"", b".", b".."}.isdisjoint(names):
        raise OSError(errno.EINVAL, "Refused a path that leads outside the destination")


def part_name(name: bytes) -> bytes:
    """What a file is called until it is whole."""
    import hashlib

    return PART + hashlib.sha256(name).hexdigest()[:24].encode()


def open_folder(root: bytes, path: bytes, make: bool = False) -> int:
    """With `make`, it is made and writable, and whatever else had its name is replaced."""
    folder = os.open(root, _FOLDER)
    try:
        for name in parts(path):
            above, folder = folder, _descend(folder, name, make)
            os.close(above)
        if make and path:
            _unlock(folder)
    except OSError:
        os.close(folder)
        raise
    return folder


@contextlib.contextmanager
def inside(root: bytes, path: bytes, make: bool = False) -> Iterator[int]:
    folder = open_folder(root, path, make)
    try:
        yield folder
    finally:
        os.close(folder)


@contextlib.contextmanager
def naming(root: bytes, path: bytes) -> Iterator[None]:
    """Errors name the whole path, and not the last part that the system call was given."""
    try:
        yield
    except OSError as error:
        error.filename = os.path.join(root, path) if path else root
        raise


def remove(folder: int, name: bytes) -> None:
    """A file, a link, or a folder with all that it holds."""
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode):
            os.unlink(name, dir_fd=folder)
            return
        below = os.open(name, _FOLDER | os.O_NOFOLLOW, dir_fd=folder)
        try:
            _unlock(below)
            for entry in os.listdir(below):
                remove(below, os.fsencode(entry))
        finally:
            os.close(below)
        os.rmdir(name, dir_fd=folder)


def put_in_place(folder: int, scratch: bytes, name: bytes) -> None:
    """A folder that has the name gives way; `tree.compare` has made sure that it may."""
    try:
        os.rename(scratch, name, src_dir_fd=folder, dst_dir_fd=folder)
    except IsADirectoryError:
        remove(folder, name)
        os.rename(scratch, name, src_dir_fd=folder, dst_dir_fd=folder)


def _descend(folder: int, name: bytes, make: bool) -> int:
    try:
        return os.open(name, _FOLDER | os.O_NOFOLLOW, dir_fd=folder)
    except OSError as error:
        if not make or error.errno not in ABSENT:
            raise
        _unlock(folder)
        if error.errno != errno.ENOENT:
            os.unlink(name, dir_fd=folder)
    with contextlib.suppress(FileExistsError):
        os.mkdir(name, 0o700, dir_fd=folder)
    return os.open(name, _FOLDER | os.O_NOFOLLOW, dir_fd=folder)


def _unlock(folder: int) -> None:
    """The copy of a read-only folder gets its mode back at the end."""
    mode = os.fstat(folder).st_mode
    if mode & 0o700 != 0o700:
        with contextlib.suppress(PermissionError):
            os.fchmod(folder, stat.S_IMODE(mode) | 0o700)
