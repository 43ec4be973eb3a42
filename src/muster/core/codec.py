"""Dataclasses to JSON and back, with no dependency, so that a controller can travel."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import math
import types
import typing
from typing import Any, TypeVar

T = TypeVar("T")


def to_plain(value: Any) -> Any:
    """`value` as strict JSON data. NaN and infinity, which JSON lacks, become text."""
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, dict):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    return {f.name: to_plain(getattr(value, f.name)) for f in dataclasses.fields(value)}


def from_plain(kind: type[T], data: Any) -> T:
    """The reverse of `to_plain`. Missing fields take their defaults; unknown ones are left out."""
    return typing.cast(T, _build(kind, data))


def digest(value: Any) -> str:
    """A hash that depends on the content alone, not on the order of keys."""
    return hashlib.sha256(json.dumps(to_plain(value), sort_keys=True).encode()).hexdigest()


_hints = functools.cache(typing.get_type_hints)


def _build(kind: Any, data: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if data is None:
        return None
    if origin in (typing.Union, types.UnionType):
        return _build(arguments[0], data)  # the only unions here are `X | None`
    if origin in (list, tuple):
        return origin(_build(arguments[0], item) for item in data)
    if origin is dict:
        return {key: _build(arguments[1], item) for key, item in data.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = _hints(kind)
        return kind(**{key: _build(hints[key], data[key]) for key in data if key in hints})
    return float(data) if kind is float and isinstance(data, str) else data
