"""The `model` key. Any of its values may hold placeholders."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BeforeValidator, create_model

from muster.config.fields import Line, Section, number, whole_number
from muster.config.templates import Scope, render_text
from muster.config.values import Text, Word, one_of, typed
from muster.core.errors import InputError
from muster.core.model import ModelFacts
from muster.sizing.layout import PRECISIONS, RECOMPUTE
from muster.sizing.request import Request

_FIELDS: dict[str, Any] = {field.name: (Line | None, None) for field in dataclasses.fields(Request)}
ModelKeys: Any = create_model("ModelKeys", __base__=Section, **_FIELDS)


def _short_form(tree: Any) -> Any:
    if not isinstance(tree, Text):
        return tree
    return {tree.part("config" if tree.endswith(".json") else "preset"): tree}


ModelSection = Annotated[ModelKeys, BeforeValidator(_short_form)]


def build_model(keys: Section | None, scope: Scope, world_size: int) -> ModelFacts | None:
    """Raises InputError for a faulty block. A layout that breaks a rule is no error: the result's
    `impossible` says why."""
    given: dict[str, Text] = {name: text for name, text in keys or () if text is not None}
    if not given:
        return None
    values = {}
    for name, text in given.items():
        try:
            values[name] = _PARSERS.get(name, _count)(text.part(render_text(text, scope)))
        except ValueError as error:
            raise InputError(f"model.{name}: {error}", text.where) from None
    try:
        return Request(**values).facts(world_size)
    except InputError as error:
        where = min(given.values(), key=lambda text: text.line).where
        raise InputError(f"model: {error}", where) from None


def _count(text: Text) -> int:
    return whole_number(text.replace("_", ""))


def _positive(text: Text) -> float:
    if (value := number(text)) <= 0:
        raise ValueError(f'"{text}" must be more than 0.')
    return value


def _switch(text: Text) -> bool:
    if not isinstance(word := typed(Text(text)), Word):
        raise ValueError("write true or false.")
    return bool(word)


_PARSERS: dict[str, Callable[[Text], Any]] = {
    "preset": str,
    "config": Text.local_path,
    "arch": one_of("gpt", "llama"),
    "sequence_parallel": _switch,
    "offload_optimizer": _switch,
    "zero": functools.partial(whole_number, least=0, most=3),
    "mtp_layers": functools.partial(whole_number, least=0),
    "recompute": one_of(*RECOMPUTE),
    "precision": one_of(*PRECISIONS),
    "attention_flops": one_of("full", "causal"),
    "gpu": str,
    "gpu_memory": _positive,
    "peak_tflops": _positive,
}
