"""Frozen code as files again."""

from __future__ import annotations

import os
import stat
from collections.abc import Mapping
from pathlib import Path

from muster.core import debug
from muster.core.errors import MusterError
from muster.engine.inputs.archive import Archive, Tree


def unpack(archive: Archive, tree: Tree, places: Mapping[str, Path]) -> None:
    """Write the frozen file of each name in `places` to its path. Raises MusterError."""
    programs = set(tree.programs)
    with archive.contents() as packs:
        for name, path in places.items():
            digest = tree.files[name]
            if digest not in packs:
                raise MusterError(
                    f"the frozen content of {name} is not in {archive.root / 'code'}, or only "
                    "another user may read it."
                )
            path.parent.mkdir(parents=True, exist_ok=True)
            mode = 0o777 if name in programs else 0o666
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                file.write(packs[digest].read(digest))


def keep_private(copy: Path, original: str) -> None:
    """A copy is open to no more people than its original."""
    with debug.suppress(OSError):
        allowed = stat.S_IMODE(os.stat(original).st_mode) | stat.S_IRWXU
        copy.chmod(stat.S_IMODE(copy.stat().st_mode) & allowed)


def below_link(name: str, links: Mapping[str, str]) -> bool:
    """Whether the path is a link, or leads through one."""
    while links and name not in ("", "/"):
        if name in links:
            return True
        name = os.path.dirname(name)
    return False
