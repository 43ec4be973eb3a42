"""One controller at a time in a results folder."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import socket
from collections.abc import Iterator

from muster.core.errors import InputError
from muster.results.store import LOCK_NAME as LOCK_NAME
from muster.results.store import Store


class InUse(InputError):
    """Another controller holds the folder."""


@contextlib.contextmanager
def claim(store: Store, shared: bool = False) -> Iterator[None]:
    """Hold the folder. The kernel lets go of it when the controller dies, however that happens.

    `shared` says that Slurm jobs may be writing their own runs there.
    """
    descriptor = _open(store)
    try:
        if other := _take(descriptor, fcntl.LOCK_EX):
            raise in_use(store, other)
        os.ftruncate(descriptor, 0)
        # A node that reads the same random line here shares the folder.
        note = f"pid {os.getpid()} on {socket.gethostname()}\n{os.urandom(8).hex()}\n"
        os.pwrite(descriptor, note.encode(), 0)
        os.fsync(descriptor)
        store.claim_note = note
        try:
            if not shared:
                store.remove_scratch()
            yield
        finally:
            os.ftruncate(descriptor, 0)
    finally:
        os.close(descriptor)


def in_use(store: Store, other: str) -> InUse:
    return InUse(
        f"another controller ({other}) is using {store.root}. "
        "Wait for it to finish, stop it with `muster cancel`, or choose another --out."
    )


def mark(store: Store) -> None:
    """Make the folder one of results, without holding it."""
    os.close(_open(store))


def last_holder(store: Store) -> str:
    """Who took the folder and has not given it back, dead or alive."""
    try:
        return store.claim_file.read_bytes().decode(errors="replace").partition("\n")[0]
    except OSError:
        return ""


def holder(store: Store) -> str:
    """The live controller that holds the folder, if there is one."""
    if not last_holder(store):  # so that looking does not get in the way of one that starts
        return ""
    with store.claim_file.open("rb") as file:
        return _take(file.fileno(), fcntl.LOCK_SH)


def _open(store: Store) -> int:
    try:
        if not store.claim_file.exists() and store.load_manifest() is None:
            _refuse_foreign_files(store)
        store.root.mkdir(parents=True, exist_ok=True)
        return os.open(store.claim_file, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        message = f"cannot keep results in {store.root}: {error.strerror}. Choose another --out."
        raise InputError(message) from None


def _take(descriptor: int, kind: int) -> str:
    """Take the lock, or say who has it."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError as error:
        holder = os.pread(descriptor, 300, 0).decode(errors="replace").partition("\n")[0]
        if error.errno in (errno.EAGAIN, errno.EACCES):
            return holder or "just starting"
        # Lustre without its flock option has no locks, so the note in the file is all there is.
        if holder and _may_be_alive(holder):
            return f"{holder}; if that is gone, delete {LOCK_NAME}"
    return ""


def _may_be_alive(holder: str) -> bool:
    pid, _, host = holder.removeprefix("pid ").partition(" on ")
    if host != socket.gethostname() or not pid.isdigit():
        return True
    try:
        os.kill(int(pid), 0)
    except OSError as error:
        return error.errno != errno.ESRCH
    return True


def _refuse_foreign_files(store: Store) -> None:
    for path in (store.results_csv, store.records_csv, store.report, store.manifest_file):
        if path.exists():
            message = f"{path} was not written by Muster, and would be overwritten."
            raise InputError(f"{message} Choose another --out.")
