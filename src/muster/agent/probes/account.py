"""The user's SSH files on this node. Each is replaced whole, since other nodes may share it."""

import os
import pwd
import stat
from typing import Any, Dict, Sequence

from muster.agent.runtime import files, native


def look(paths: Sequence[str]) -> Dict[str, Any]:
    """Who we are, the port that we came in at, and the text of the files that exist."""
    return {
        "user": pwd.getpwuid(os.getuid()).pw_name,
        "port": int(native.ssh_connection()[3] or 22),
        "files": {path: _read(path) for path in paths},
    }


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
            return native.fsdecode(file.read())
    except FileNotFoundError:
        return ""


def _write(path: str, text: str) -> None:
    target = os.path.realpath(native.path(path))  # a link into the user's dotfiles stays a link
    mode = stat.S_IMODE(os.stat(target).st_mode) if os.path.exists(target) else 0o600
    files.replace(target, native.fsencode(text), mode)
