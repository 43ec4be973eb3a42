"""The folders in which jobs run their frozen code."""

import contextlib
import hashlib
import json
import os
import shutil
import stat
import time
from typing import Dict, Iterator, List, Tuple

from muster.agent.runtime import files, native
from muster.agent.transfer.tree.writer import file_digest

_COPIED = 1 << 20  # a larger file is data, and gets a hard link
_CROWDED = 10_000  # as /home can be
_RECORD = b".muster/files.json"


def clone(source: str, dest: str) -> None:
    """Make `dest` appear whole, as a copy of `source`. One that is there already stays."""
    origin, target = native.path(source), native.path(dest)
    if os.path.exists(target):
        return
    scratch = target + native.fsencode(f".{os.urandom(6).hex()}.muster-tmp")
    try:
        os.makedirs(scratch)
        for name in _below(origin):
            _copy(os.path.join(origin, name), os.path.join(scratch, name))
        os.rename(scratch, target)
    except OSError:
        shutil.rmtree(scratch, ignore_errors=True)
        if not os.path.exists(target):
            raise


def link_the_rest(dest: str, source: str, hidden: List[str]) -> None:
    """Give each folder of `dest` links to what its twin in `source` holds besides, but for the
    paths in `hidden`."""
    target, origin, absent = (
        native.path(dest),
        native.path(source),
        set(map(native.fsencode, hidden)),
    )
    for folder, _, _ in list(os.walk(target)):
        inner = folder[len(target) + 1 :]
        try:
            names = os.listdir(os.path.join(origin, inner))
        except OSError:
            continue
        if len(names) > _CROWDED and len(os.listdir(folder)) == 1:  # only on the way to the code
            continue
        for name in names:
            path = os.path.join(inner, name)
            if name != b"__pycache__" and path not in absent:
                with contextlib.suppress(FileExistsError):
                    os.symlink(os.path.join(origin, path), os.path.join(target, path))


def unlink_the_rest(dest: str) -> None:
    """Remove the links that `link_the_rest` made into the root folder."""
    target = native.path(dest)
    for name in list(_below(target)):
        with contextlib.suppress(OSError):
            if os.readlink(os.path.join(target, name)) == b"/" + name:
                os.unlink(os.path.join(target, name))


def link(dest: str, source: str, names: List[str]) -> bool:
    """Give `dest` links to these paths of `source`. False if one of them is gone."""
    origins = [native.path(f"{source}/{name}") for name in names]
    if not all(map(os.path.lexists, origins)):
        return False
    for origin, name in zip(origins, names):
        target = native.path(f"{dest}/{name}")
        if not os.path.lexists(target):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            os.symlink(origin, target)
    return True


def stamps(folder: str) -> Dict[str, str]:
    """Of all in a copy that is no link. A folder's is empty."""
    root, found = native.path(folder), {}
    for name in _below(root):
        with contextlib.suppress(OSError):
            status = os.lstat(os.path.join(root, name))
            if not stat.S_ISLNK(status.st_mode):
                is_file = stat.S_ISREG(status.st_mode)
                found[native.fsdecode(name)] = f"{status.st_size}:{status.st_mtime_ns}" * is_file
    return found


def state(folder: str) -> str:
    """A digest that changes with any file, link or folder in a copy."""
    root, digest = native.path(folder), hashlib.sha256()
    for name in sorted(_below(root)):
        status = os.lstat(os.path.join(root, name))
        # A folder's time moves when Python makes its __pycache__.
        content = () if stat.S_ISDIR(status.st_mode) else (status.st_size, status.st_mtime_ns)
        digest.update(ascii((name, status.st_mode, content)).encode())
    return digest.hexdigest()


def is_empty(folder: str) -> bool:
    walk = os.walk(native.path(folder))
    return not any(names for _, _, names in walk)


def save_edits(dest: str, coming: Dict[str, str]) -> Tuple[List[str], str, List[str]]:
    """For a folder of the user's, before it gets the files in `coming`, each with its SHA-256 or
    its size and time. Keeps a second copy of the files that were edited there, and would be lost.
    Gives their names, their folder, and the names of the files that are to be removed."""
    root = native.path(dest)
    try:
        sent = json.loads(native.read(native.fsdecode(os.path.join(root, _RECORD))))["files"]
    except (ValueError, KeyError):
        sent = {}
    saved = f"{dest}/.muster/edited/{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    edited, gone = [], []
    for name in sorted({*coming, *sent}):
        path = os.path.join(root, native.fsencode(name))
        if os.path.islink(path) or not os.path.isfile(path):
            continue
        gone += [name] * (name not in coming)
        if not any(_matches(path, one) for one in (coming.get(name), sent.get(name)) if one):
            os.makedirs(os.path.dirname(native.path(f"{saved}/{name}")), exist_ok=True)
            _copy(path, native.path(f"{saved}/{name}"))
            edited.append(name)
    return edited, saved, gone


def note_sent(dest: str, sent: Dict[str, str], gone: List[str]) -> None:
    root = native.path(dest)
    for name in gone:
        path = os.path.join(root, native.fsencode(name))
        with contextlib.suppress(OSError):
            os.unlink(path)
            # An empty folder could still be imported.
            shutil.rmtree(os.path.join(os.path.dirname(path), b"__pycache__"), ignore_errors=True)
            if os.path.dirname(name):
                os.rmdir(os.path.dirname(path))
    record = json.dumps({"format": 1, "files": sent}).encode()
    files.write(native.fsdecode(os.path.join(root, _RECORD)), record)


def _matches(path: bytes, fingerprint: str) -> bool:
    size, colon, mtime = fingerprint.partition(":")
    if not colon:
        return file_digest(path) == fingerprint
    status = os.stat(path)  # some file systems keep whole seconds
    return status.st_size == int(size) and status.st_mtime_ns // 10**9 == int(mtime) // 10**9


def _below(root: bytes) -> Iterator[bytes]:
    """A folder comes before what it holds."""
    for folder, below, names in os.walk(root):
        below[:] = [name for name in below if name != b"__pycache__"]
        yield from (os.path.join(folder, name)[len(root) + 1 :] for name in below + names)


def _copy(origin: bytes, target: bytes) -> None:
    status = os.lstat(origin)
    if stat.S_ISDIR(status.st_mode):
        os.mkdir(target)
        return
    if stat.S_ISREG(status.st_mode) and status.st_size > _COPIED:
        with contextlib.suppress(OSError):
            os.link(origin, target)
            return
    shutil.copy2(origin, target, follow_symlinks=False)
