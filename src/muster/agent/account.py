"""The user's SSH files on this node. Each is replaced whole, since other nodes may share it."""

import contextlib
import os
import pwd
import socket
import stat
from typing import Any, Dict, List

from . import native


def look(paths: List[str]) -> Dict[str, Any]:
    """Who we are, the port that we came in at, and the text of the files that exist."""
    connection = os.environ.get("SSH_CONNECTION", "").split()
    return {
        "user": pwd.getpwuid(os.getuid()).pw_name,
        "port": int(connection[3]) if len(connection) == 4 else 22,
        "files": {path: _read(path) for path in paths},
    }


def resolvable(names: List[str]) -> List[str]:
    found = []
    for name in names:
        with contextlib.suppress(OSError):
            socket.getaddrinfo(native.raw(name), 22, 0, socket.SOCK_STREAM)
            found.append(name)
    return found


def update(replace: Dict[str, str], append: Dict[str, str]) -> None:
    """What is to be appended is left out if another node has added it meanwhile."""
    for folder in ("~/.ssh", "~/.ssh/muster"):
        os.makedirs(native.path(folder), 0o700, exist_ok=True)
    for path, text in replace.items():
        if _read(path) != text:
            _write(path, text)
    for path, text in append.items():
        old = _read(path)
        if text not in old:
            _write(path, old + ("\n" if old and not old.endswith("\n") else "") + text)


def _read(path: str) -> str:
    try:
        with open(native.path(path), "rb") as file:
            return native.cooked(file.read())
    except FileNotFoundError:
        return ""


def _write(path: str, text: str) -> None:
    target = os.path.realpath(native.path(path))  # a link into the user's dotfiles stays a link
    mode = stat.S_IMODE(os.stat(target).st_mode) if os.path.exists(target) else 0o600
    scratch = target + native.raw(f".{os.urandom(6).hex()}.muster-tmp")
    try:
        with open(os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(native.raw(text))
            file.flush()
            os.fchmod(file.fileno(), mode)
            os.fsync(file.fileno())  # an empty authorized_keys after a crash would lock us out
        os.replace(scratch, target)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(scratch)
