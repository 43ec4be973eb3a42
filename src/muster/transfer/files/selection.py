"""Which paths of a source stay behind: for code, what git ignores, and results."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from muster.agent.transfer.tree.paths import PART
from muster.core.git import listed_files, repository_of
from muster.core.text import decode
from muster.transfer.files import gitignore
from muster.transfer.files.gitignore import Rule

UNFINISHED = PART.decode()
_NEVER_CODE = (".git", ".muster")
_RESULTS = "results"
_PRIVATE = re.compile(
    r"\.env(\.(?!example|sample|template|dist).*)?|\.(netrc|git-credentials|pypirc|pgpass)"
)


def looks_like_code(folder: Path) -> bool:
    """Any other folder is data, and is copied whole. So is one that its repository ignores."""
    if repository_of(folder):
        return not Selection(folder, code=True).is_ignored("")
    if (folder / _RESULTS).is_dir() and any(folder.glob(f"{_RESULTS}/*/{results_mark()}")):
        return True
    return (folder / ".gitignore").exists()


def is_private(path: str) -> bool:
    """Whether the file is made to hold secrets, as a .env or a private key is."""
    name = path.rpartition("/")[2]
    if not name.endswith((".pem", ".key")) and not name.startswith("id_"):
        return bool(_PRIVATE.fullmatch(name))
    try:
        with open(path, "rb") as file:
            return b"PRIVATE KEY-----" in file.read(1 << 14)
    except OSError:
        return False


def results_mark() -> str:
    """The file that every results folder has. Imported late, since a data set has no use for it."""
    from muster.store.markers import LOCK

    return LOCK


class Selection:
    """Paths are relative to `root`. `skip` are further patterns, in the manner of .gitignore.
    Python `environments` work only at the path where they were made. Without `keys`, files
    that hold secrets stay behind."""

    def __init__(
        self,
        root: Path,
        code: bool,
        skip: Sequence[str] = (),
        environments: bool = True,
        keys: bool = True,
    ) -> None:
        self._marks = [results_mark()] if code else []
        self._marks += [] if environments else ["pyvenv.cfg", "conda-meta"]
        self._root, self._code, self._keys = root, code, keys
        self._skip = gitignore.parse("\n".join(skip))
        self._top = repository_of(root) if code else None
        self._lead = _slashed(os.path.relpath(root.resolve(), self._top)) if self._top else ""
        self._rules: dict[str, list[Rule]] = {}
        self._named: set[str] = set()

    @property
    def takes_all(self) -> bool:
        return self._keys and not (self._code or self._skip)

    def insist_on(self, path: str) -> None:
        """A folder that the user names is copied, and whole, even though git ignores it."""
        if self._code and self.is_ignored(path):
            self._named.add(_slashed(path))

    def leaves_out(self, folder: str, name: str, is_folder: bool) -> bool:
        """`folder` is empty or ends with a slash, and is not itself left out."""
        path = folder + name
        if name.startswith(UNFINISHED) or gitignore.ignores(self._skip, path, name, is_folder):
            return True
        if not (self._keys or is_folder) and is_private(f"{self._root}/{path}"):
            return True
        if not self._code:
            return False
        marks = (f"{self._root}/{path}/{mark}" for mark in self._marks)
        if name in _NEVER_CODE or (is_folder and any(map(os.path.exists, marks))):
            return True
        if self._named and folder.startswith(tuple(self._named)):
            return False
        whole = self._lead + path
        ignored = gitignore.ignores(self._rules_in(self._lead + folder), whole, name, is_folder)
        return ignored and path not in self._tracked

    def is_ignored(self, path: str) -> bool:
        """Whether git ignores this folder, or one above it."""
        above = ""
        for name in filter(None, (self._lead + path).split("/")):
            if gitignore.ignores(self._rules_in(above), above + name, name, True):
                return True
            above += f"{name}/"
        return False

    def _rules_in(self, folder: str) -> list[Rule]:
        """For a folder that is named from the repository's top."""
        if folder not in self._rules:
            top = self._top or self._root
            above, _, name = folder.removesuffix("/").rpartition("/")
            if not folder:
                rules = self._read(top / ".git/info/exclude", "")
            else:
                rules = self._rules_in(_slashed(above))
            if folder and gitignore.ignores(rules, folder[:-1], name, True):
                rules = gitignore.parse("*")  # all that is left of it is what git tracks
            else:
                if folder == self._lead and not (self._root / _RESULTS / "__init__.py").exists():
                    rules = rules + gitignore.parse(f"/{_RESULTS}/", folder)
                rules = rules + self._read(top / folder / ".gitignore", folder)
            self._rules[folder] = rules
        return self._rules[folder]

    @staticmethod
    def _read(file: Path, folder: str) -> list[Rule]:
        try:
            return gitignore.parse(decode(file.read_bytes()), folder) if file.is_file() else []
        except OSError:
            return []

    @functools.cached_property
    def _tracked(self) -> set[str]:
        """No pattern hides a file that git tracks, or the folders above it."""
        listed = listed_files(self._root, "--recurse-submodules") if self._top else None
        paths: set[str] = set()
        for path in listed or ():
            while path and path not in paths:
                paths.add(path)
                path = path.rpartition("/")[0]
        return paths


def _slashed(path: str) -> str:
    return "" if path in ("", ".") else f"{path}/"
