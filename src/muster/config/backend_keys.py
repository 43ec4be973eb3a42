"""The keys that the backends bring to the cluster file and the experiment file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import pydantic

from muster import backends
from muster.config.fields import Section, validate, where_is

KEYS = {name: key for name in backends.names() if (key := backends.named(name).key())}
# Those that are mappings. An experiment may add to them.
SECTIONS = [
    name
    for name, key in KEYS.items()
    if isinstance(key.type, type) and issubclass(key.type, Section)
]


def _model(names: list[str]) -> Any:
    fields: dict[str, Any] = {name: (KEYS[name].type | None, None) for name in names}
    return pydantic.create_model("BackendKeys", __base__=Section, **fields)


if TYPE_CHECKING:

    class InCluster(Section): ...

    class InExperiment(Section): ...

else:
    InCluster, InExperiment = _model(list(KEYS)), _model(SECTIONS)


def given(keys: Section, tree: Mapping[Any, Any], where: str) -> dict[str, Any]:
    """The value of each backend's key that is set. In `tree`, an empty mapping may lack its {}."""
    values = {name: getattr(keys, name, None) for name in KEYS}
    for name in SECTIONS:
        if name in tree and values[name] is None:
            values[name] = validate(KEYS[name].type, {}, where_is(tree, [name], where))
    return {name: value for name, value in values.items() if value is not None}
