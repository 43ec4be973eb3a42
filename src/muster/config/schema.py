"""JSON Schemas for editors, derived from the classes that check the files.

A schema knows keys and shapes. It allows every file that Muster accepts, and Muster checks more.
"""

from __future__ import annotations

import types
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BeforeValidator, PlainValidator

from muster.config.cluster import ClusterKeys
from muster.config.fields import Section
from muster.config.keys import ExperimentKeys
from muster.config.schema_help import HELP
from muster.config.values import Text
from muster.config.variants import NOT_IN_VARIANTS

Schema = dict[str, Any]

_DIALECT = "http://json-schema.org/draft-07/schema#"  # the one that every editor reads
_EMPTY: Schema = {"type": "null"}
# Muster reads every scalar as text, so `name: 7` and `port: "22"` are both good.
_SCALAR: Schema = {"type": ["string", "number", "boolean", "null"]}
_SCALARS: Schema = {"anyOf": [_SCALAR, {"type": "array", "items": _SCALAR}]}
_WHOLE: Schema = {"type": ["integer", "string"], "pattern": r"^\s*[0-9]+\s*$"}
_TRUTH: Schema = {"anyOf": [{"type": "boolean"}, {"enum": ["yes", "no", "on", "off", 1, 0]}]}


def cluster_schema() -> Schema:
    return {"$schema": _DIALECT, "title": "Muster cluster file", **_section(ClusterKeys)}


def experiment_schema() -> Schema:
    schema = _section(ExperimentKeys)
    keys, required = schema["properties"], schema.pop("required")
    keys["cluster"] |= _either(_SCALAR, _section(ClusterKeys))
    own = {key: {"$ref": f"#/properties/{key}"} for key in keys if key not in NOT_IN_VARIANTS}
    keys["variants"] |= _either(_mapping(_either(_object(own), _EMPTY)), _EMPTY)
    # Each variant may have its own `run`.
    needs = _either({"required": required}, {"required": ["variants"]})
    return {"$schema": _DIALECT, "title": "Muster experiment file", **schema, **needs}


def _section(kind: type[Section], path: str = "") -> Schema:
    keys, required = {}, []
    for name, field in kind.model_fields.items():
        key = field.alias or name
        shape = _shape(field.annotation, field.metadata, path + key)
        if field.is_required():
            required.append(key)
        else:
            shape = _either(shape, _EMPTY)
        keys[key] = {**shape, **({"description": HELP[path + key]} if path + key in HELP else {})}
    return _object(keys) | ({"required": required} if required else {})


def _shape(kind: Any, marks: list[Any], path: str) -> Schema:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return _shape(parts[0], [*parts[1:], *marks], path)
    if marks and isinstance(last := marks[-1], BeforeValidator):
        # What it makes of a single value tells which short form it stands for.
        long = _shape(kind, marks[:-1], path)
        convert: Any = last.func
        listed = isinstance(convert(Text("value")), list)
        return _either(long.get("items", {}) if listed else _SCALAR, long)
    if marks and not isinstance(marks[-1], PlainValidator):
        return _shape(kind, marks[:-1], path)
    if marks:
        return _parsed(kind, path)
    if origin in (Union, types.UnionType):
        return _either(*(_shape(part, [], path) for part in parts if part is not type(None)))
    if origin is Literal:
        return {"enum": list(parts)}
    if origin is list:
        return {"type": "array", "items": _shape(parts[0], [], path)}
    if origin is dict:
        return _mapping(_shape(parts[1], [], path))
    if isinstance(kind, type) and issubclass(kind, Section):
        return _section(kind, path + ".")
    return _TRUTH if kind is bool else {}


def _parsed(kind: Any, path: str) -> Schema:
    """A function reads this value, and `kind` is only what it returns."""
    if path.rpartition(".")[2] == "env":
        return _either(_SCALAR, _object({"prepend": _SCALARS, "append": _SCALARS}))
    if kind == list[Text]:
        return _SCALARS
    if kind is Any or get_origin(kind) in (list, dict):
        return {}
    return _WHOLE if kind is int else _SCALAR


def _object(keys: Schema) -> Schema:
    return {"type": "object", "properties": keys, "additionalProperties": False}


def _mapping(values: Schema) -> Schema:
    return {"type": "object", "additionalProperties": values}


def _either(*shapes: Schema) -> Schema:
    choices = [choice for shape in shapes for choice in shape.get("anyOf", [shape])]
    if {} in choices:
        return {}
    if _SCALAR in choices:
        choices = [choice for choice in choices if choice != _EMPTY]
    return choices[0] if len(choices) == 1 else {"anyOf": choices}
