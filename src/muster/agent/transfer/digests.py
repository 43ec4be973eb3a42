"""The SHA-256 of a large file, remembered for as long as the file stays as it is."""

import contextlib
import errno
import hashlib
import os
import stat
from typing import List, Optional

from muster.agent.runtime import files, native
from muster.agent.transfer.tree.writer import file_digest

_CACHE = "~/.cache/muster/digests"


def identity(path: str) -> Optional[List[int]]:
    """The same on two machines only if it is the same file. Empty for a folder, None if absent."""
    try:
        found = os.stat(native.path(path))
    except (FileNotFoundError, NotADirectoryError):
        return None
    known = [found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns]
    return known if stat.S_ISREG(found.st_mode) else []


def afresh(path: str) -> str:
    """Of a file that is not worth remembering. Empty if it cannot be read."""
    return file_digest(native.path(path))


def of(path: str) -> str:
    before = identity(path)
    note = _CACHE + "/" + hashlib.sha256(native.fsencode(f"{path} {before}")).hexdigest()[:32]
    digest = native.read(native.fsdecode(native.path(note)))
    if len(digest) != 64:
        digest = file_digest(native.path(path))
        if not digest or identity(path) != before:
            raise OSError(errno.EIO, "Cannot be read, or changed while it was read", path)
        with contextlib.suppress(OSError):
            files.write(note, digest.encode())
    return digest
