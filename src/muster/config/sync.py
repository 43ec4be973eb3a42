"""The `sync` key of experiment.yaml."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainValidator

from muster.config.values import Text, Word, typed
from muster.core.errors import InputError
from muster.core.sync import Sync


def _paths(value: Any) -> list[Text]:
    if isinstance(value, Text):
        if isinstance(word := typed(value), Word):
            return [value.part(".")] if word else []
        value = [value]
    if not isinstance(value, list) or not all(isinstance(item, Text) and item for item in value):
        raise ValueError("write true, or a list of paths as in [src, train.py].")
    return value


SyncKey = Annotated[list[Text], PlainValidator(_paths)]


def build_sync(paths: list[Text], folder: Path, workdir: str | None) -> Sync | None:
    """`folder` is the experiment file's, and `workdir` the resolved key, if the file has it."""
    if not paths:
        return None
    sources = [_source(path, folder) for path in paths]
    root = Path(os.path.commonpath([folder, *sources]))
    names = tuple(dict.fromkeys(os.path.relpath(source, root) for source in sources))
    # A `workdir` in the middle of what is copied means that part of the copy.
    if workdir and root in Path(workdir).parents:
        return Sync(str(root), names, None, os.path.relpath(workdir, root))
    inside = "." if workdir == str(root) else os.path.relpath(folder, root)
    return Sync(str(root), names, workdir, inside)


def _source(path: Text, folder: Path) -> Path:
    source = path.local_path()
    if not os.path.exists(source):
        raise InputError(f"sync: {source} does not exist. Check the path.", path.where)
    if path.startswith(("/", "~")) and not source.is_relative_to(folder):
        raise InputError(
            f"sync: {path} would not be at that path on the nodes. Write it relative to this "
            "file, or copy it with `muster sync`.",
            path.where,
        )
    return source
