"""Asking git about a folder."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path


def git(folder: Path, *arguments: str) -> str | None:
    """What git prints, or None if it fails or is not there."""
    argv = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    try:
        done = subprocess.run(argv, capture_output=True, stdin=subprocess.DEVNULL, check=False)
    except OSError:
        return None
    return os.fsdecode(done.stdout) if done.returncode == 0 else None


def listed_files(folder: Path, *options: str) -> list[str] | None:
    """What `git ls-files` names, or None if it fails."""
    listed = git(folder, "ls-files", "-z", *options)
    return None if listed is None else [name for name in listed.split("\0") if name]


def head_of(folder: Path) -> tuple[str | None, bool | None]:
    """The commit that is checked out, and whether a tracked file differs from it."""
    options = ("--porcelain=v2", "--branch", "-uno", "--no-ahead-behind")
    if not repository_of(folder) or (status := git(folder, "status", *options)) is None:
        return None, None
    lines = status.splitlines()
    commit = next((line.split()[2] for line in lines if line.startswith("# branch.oid ")), None)
    return None if commit == "(initial)" else commit, any(line[:1] != "#" for line in lines)


def repository_of(folder: Path) -> Path | None:
    """The top of the checkout that `folder` really lies in, found without starting git."""
    real = folder.resolve()
    return next((up for up in (real, *real.parents) if os.path.exists(up / ".git")), None)
