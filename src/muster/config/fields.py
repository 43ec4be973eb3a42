"""The kinds of value that the files' keys take, and validation that names the file and line."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import pydantic
from pydantic import BeforeValidator, PlainValidator

from muster.config.values import Text
from muster.config.values import whole_number as whole_number
from muster.core.durations import parse_duration
from muster.core.errors import InputError, suggest

T = TypeVar("T")
S = TypeVar("S", bound="Section")


def scalar(value: Any) -> Text:
    if not isinstance(value, Text):
        kind = "a list" if isinstance(value, list) else "a mapping"
        raise ValueError(f"needs a single value, not {kind}. Put it in quotes if it is text.")
    return value


def number(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f'"{text}" is not a number.')
    return value


def parsed_by(parse: Callable[[Text], Any]) -> PlainValidator:
    return PlainValidator(lambda value: parse(scalar(value)))


def short_for(key: str) -> BeforeValidator:
    """A single value may stand for a mapping that has only `key`."""
    return BeforeValidator(lambda tree: {tree.part(key): tree} if isinstance(tree, Text) else tree)


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


Line = Annotated[Text, PlainValidator(scalar)]
Count = Annotated[int, parsed_by(whole_number)]
CountOrZero = Annotated[int, parsed_by(lambda text: whole_number(text, least=0))]
Port = Annotated[int, parsed_by(lambda text: whole_number(text, most=65535))]
Number = Annotated[float, parsed_by(number)]
Duration = Annotated[float, parsed_by(parse_duration)]
Many = Annotated[list[T], BeforeValidator(_as_list)]  # one item needs no brackets


class Section(pydantic.BaseModel):
    """A mapping with fixed keys. One that is left empty counts as left out."""

    model_config = pydantic.ConfigDict(defer_build=True, arbitrary_types_allowed=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_keys(cls, tree: Any) -> Any:
        if not isinstance(tree, dict):
            return tree
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in tree:
            if key not in known:
                raise InputError(f'unknown key "{key}". {suggest(key, known)}', key.where)
        # A bare `~` is YAML's null, but as a path it can only mean home.
        empty = [k for k, v in tree.items() if isinstance(v, Text) and v.null and v != "~"]
        return {key: value for key, value in tree.items() if key not in empty}


def validate(kind: type[S], tree: Any, where: str) -> S:
    """Check `tree`, which stands at `where`."""
    try:
        return kind.model_validate(tree)
    except pydantic.ValidationError as failure:
        error = failure.errors()[0]
    path = [step for step in error["loc"] if step != "[key]"]
    name = ".".join(step for step in path if isinstance(step, str))
    value = error["input"]
    where = value.where if isinstance(value, Text) else where_is(tree, path, where)
    if error["type"] == "missing":
        raise InputError(f'the key "{name}" is missing. Add it.', where)
    if error["type"] == "value_error":
        problem = str(error["ctx"]["error"])
    elif error["type"] == "literal_error":
        choices = re.findall(r"'([^']*)'", str(error["ctx"]["expected"]))
        problem = f'"{value}" is not known. {suggest(str(value), choices)}'
    elif error["type"].startswith("bool"):
        problem = "write true or false."
    elif error["type"] in ("dict_type", "model_type"):
        problem = "needs keys with values, as in {key: value}."
    else:
        problem = error["msg"] + "."
    raise InputError(f"{name}: {problem}" if name else problem, where)


def where_is(tree: Any, path: list[str | int], otherwise: str) -> str:
    """The place of the last key on `path` that `tree` has."""
    for step in path:
        if isinstance(tree, dict) and step in tree:
            otherwise = next(key for key in tree if key == step).where
            tree = tree[step]
        elif isinstance(tree, list) and isinstance(step, int):
            tree = tree[step]
            if isinstance(tree, dict) and tree:
                otherwise = next(iter(tree)).where
    return otherwise
