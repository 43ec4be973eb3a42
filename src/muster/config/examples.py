"""The examples that come with the package."""

from __future__ import annotations

from pathlib import Path

from muster.core.errors import InputError, suggest

_PACKAGE = Path(__file__).parents[1]
_LEFT_BY_RUNS = {"results", "__pycache__"}


def example_folders() -> dict[str, Path]:
    # A wheel has them inside the package, and a checkout beside `src`.
    homes = (_PACKAGE / "examples", _PACKAGE.parents[1] / "examples")
    home = next((home for home in homes if home.is_dir()), homes[0])
    return {folder.name: folder for folder in sorted(home.glob("[a-z]*")) if folder.is_dir()}


def example_files(name: str) -> dict[Path, Path]:
    """Where each of the example's files is, by its path inside the example."""
    if name not in (known := example_folders()):
        raise InputError(f'there is no example "{name}". {suggest(name, known)}', "--example")
    files = {file.relative_to(known[name]): file for file in sorted(known[name].rglob("*"))}
    return {
        inside: file
        for inside, file in files.items()
        if file.is_file() and not _LEFT_BY_RUNS & set(inside.parts[:-1])
    }
