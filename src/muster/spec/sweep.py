"""The axes of a sweep, and its points."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from muster.core.errors import InputError
from muster.spec.values import Text, as_data, typed

MAX_RUNS = 100_000
_RESERVED = ("id", "repeat", "status", "run_dir", "hostfile", "world_size")
_JINJA_WORDS = ("true", "false", "none", "True", "False", "None", "in", "is", "if", "not", "self")


@dataclass(frozen=True)
class Axis:
    name: Text
    columns: tuple[str, ...]  # its own name, or the keys of its mappings
    choices: tuple[dict[str, Any], ...]


def check_name(name: Text) -> Text:
    """For a parameter or an axis. Raises ValueError."""
    if not re.fullmatch(r"[A-Za-z_]\w*", name):
        fixed = re.sub(r"\W", "_", name)
        advice = f'Call it "{fixed}".' if re.match("[A-Za-z_]", fixed) else "Start with a letter."
        raise ValueError(f'"{name}" cannot be used in a placeholder. {advice}')
    if name in _RESERVED or name in _JINJA_WORDS:
        raise ValueError(f'the name "{name}" is taken by Muster. Choose another.')
    return name


def read_axes(sweep: Mapping[Text, Any]) -> list[Axis]:
    axes = [
        _read_axis(name, tree if isinstance(tree, list) else [tree]) for name, tree in sweep.items()
    ]
    owners: dict[str, str] = {}
    for axis in axes:
        for column in {axis.name, *axis.columns}:
            if owners.setdefault(column, axis.name) != axis.name:
                message = f'the axes "{owners[column]}" and "{axis.name}" both set "{column}".'
                raise InputError(message + " Keep one.", axis.name.where)
    return axes


def points(axes: list[Axis]) -> Iterator[dict[str, Any]]:
    """Every combination, with the last axis changing fastest."""
    for choices in itertools.product(*(axis.choices for axis in axes)):
        yield {name: value for choice in choices for name, value in choice.items()}


def _read_axis(name: Text, items: list[Any]) -> Axis:
    if not items or (len(items) == 1 and items[0] == "" and items[0].null):
        raise InputError(f'the axis "{name}" has no values. List some, or remove it.', name.where)
    mappings = [item for item in items if isinstance(item, dict)]
    if mappings and len(mappings) < len(items):
        raise InputError(f'the axis "{name}" mixes mappings and values. Use one kind.', name.where)
    for key in (key for mapping in mappings for key in mapping):
        try:
            check_name(key)
        except ValueError as error:
            raise InputError(str(error), key.where) from None
    values = [typed(item) for item in items]
    seen: set[str] = set()
    for value in values:
        text = json.dumps(as_data(value), sort_keys=True, ensure_ascii=False)
        if text in seen:
            message = f'the axis "{name}" has {text} twice. Remove one; `repeat` repeats runs.'
            raise InputError(message, name.where)
        seen.add(text)
    if not mappings:
        return Axis(name, (str(name),), tuple({str(name): value} for value in values))
    columns = tuple(dict.fromkeys(key for value in values for key in value))
    return Axis(name, columns, tuple({str(name): value, **value} for value in values))
