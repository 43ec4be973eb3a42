"""A program's values, as the tree that the same experiment in a file would give."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from muster.config.values import Text
from muster.core.errors import InputError
from muster.core.manifest import param_text

ORIGIN = "experiment"  # stands for the file's name in messages
_MAX_DEPTH = 40
_MAX_ITEMS = 500_000


class UnwrittenFile(dict[str, Any]):
    """Keys that stand for the file at `path`, so the current folder is not their code."""

    def __init__(self, keys: Mapping[str, Any], path: Path) -> None:
        super().__init__(keys)
        self.path = path


def load_mapping(keys: Mapping[str, Any]) -> dict[Text, Any]:
    """Relative paths start at the current folder."""
    tree: dict[Text, Any] = _tree(plain_data(keys, ORIGIN), Text.given("", ORIGIN))
    return tree


def plain_data(value: Any, where: str, depth: int = 0) -> Any:
    """`value` as dicts, lists, text, numbers, bools and None."""
    if depth > _MAX_DEPTH:
        raise InputError("this is nested too deeply, or contains itself.", where)
    if getattr(value, "ndim", None) == 0 and hasattr(value, "item"):  # NumPy's, or torch's
        item = value.item()
        # A float32's 0.1 is 0.10000000149 as a float, and only its own text has what was meant.
        short = isinstance(item, float) and re.fullmatch(r"[-+.\de]+", str(value))
        value = float(str(value)) if short else item
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str) and re.search("[\0\ud800-\udfff]", value):
        raise InputError("a value cannot hold a NUL or half a character. Remove it.", where)
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Mapping):
        return {
            param_text(plain_data(key, where)): plain_data(item, f"{where}[{key!r}]", depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, set | frozenset):
        raise InputError("a set has no order. Give sorted(...) of it.", where)
    if isinstance(value, bytes) or not isinstance(value, Iterable):
        kind = type(value).__name__
        raise InputError(f"a value of the type {kind} has no place here. Give text.", where)
    items = []
    for item in value:
        items.append(plain_data(item, where, depth + 1))
        if len(items) > _MAX_ITEMS:
            raise InputError(f"this has more than {_MAX_ITEMS:,} values. Give fewer.", where)
    return items


def _tree(value: Any, place: Text) -> Any:
    if isinstance(value, list):
        return [_tree(item, place) for item in value]
    if isinstance(value, dict):
        tree = {}
        for name, item in value.items():
            key = place.part(name)
            key.source = f"{place.source}[{name!r}]"
            tree[key] = _tree(item, key)
        return tree
    text = place.part(param_text(value))
    text.quoted = isinstance(value, str)  # so "007" and "no" stay text
    return text
