"""The end of a sync, once the files are there: links, deletions, modes and times."""

import contextlib
import errno
import os
import stat
from typing import List

from muster.agent.runtime import native
from muster.agent.transfer.tree import diff as tree
from muster.agent.transfer.tree import paths as tree_paths
from muster.agent.transfer.tree.paths import inside, naming


def finish(key: str, delete: List[str]) -> None:
    copy = tree.copies.pop(key)
    if not (copy.untidy or copy.links or copy.retouch or delete):
        return
    copy.make_root()
    for entry in copy.retouch:
        with naming(copy.root, entry.path), inside(copy.root, entry.folder) as folder:
            if stat.S_ISREG(os.lstat(entry.name, dir_fd=folder).st_mode):
                os.chmod(entry.name, stat.S_IMODE(entry.mode), dir_fd=folder)
                _set_time(folder, entry.name, entry.mtime)
    unread = {entry.path for entry in copy.wanted.values()}
    for entry in copy.links:
        if stat.S_ISREG(entry.mode) and entry.link in unread:
            continue
        with naming(copy.root, entry.path), inside(copy.root, entry.folder, True) as folder:
            _link(copy.root, folder, entry)
    for path in set(map(native.fsencode, delete)) - copy.in_the_way:  # those have given way already
        *above, name = tree_paths.parts(path)
        with naming(copy.root, path), inside(copy.root, b"/".join(above), True) as folder:
            tree_paths.remove(folder, name)
    # The deepest first, since making a folder changes the time of the one above.
    for path in [] if copy.file else sorted(copy.folders, reverse=True):
        with naming(copy.root, path), inside(copy.root, path, True) as folder:
            mode, mtime = copy.folders[path]
            found = os.fstat(folder)
            with contextlib.suppress(PermissionError):  # it is someone else's
                if path and (found.st_mode ^ mode) & 0o1777:
                    # A group that the destination's folders hand down is the site's choice.
                    os.fchmod(folder, stat.S_IMODE(mode) | found.st_mode & stat.S_ISGID)
                if not tree.same_time(found.st_mtime_ns, mtime):
                    os.utime(folder, ns=(mtime, mtime))


def _link(root: bytes, folder: int, entry: tree.Entry) -> None:
    assert entry.link is not None
    scratch = tree_paths.part_name(os.urandom(16))
    if stat.S_ISLNK(entry.mode):
        os.symlink(entry.link, scratch, dir_fd=folder)
        _set_time(folder, scratch, entry.mtime)
    else:
        *above, name = tree_paths.parts(entry.link)
        with inside(root, b"/".join(above)) as first:
            os.link(name, scratch, src_dir_fd=first, dst_dir_fd=folder, follow_symlinks=False)
    try:
        tree_paths.put_in_place(folder, scratch, entry.name)
    finally:
        tree_paths.remove(folder, scratch)  # a rename between two names of one file leaves both


def _set_time(folder: int, name: bytes, mtime: int) -> None:
    try:
        os.utime(name, ns=(mtime, mtime), dir_fd=folder, follow_symlinks=False)
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
