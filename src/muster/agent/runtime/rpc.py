"""Calls, replies and events as messages. Both ends use this module."""

import importlib
from typing import Any, Dict, Sequence

from muster.agent.runtime import wire


def name_of(target: Any) -> str:
    """What `find` takes to get this function or class in another process."""
    return f"{target.__module__}:{target.__qualname__}"


def find(name: str) -> Any:
    module, _, attribute = name.partition(":")
    return getattr(importlib.import_module(module), attribute)


def by_name(
    function: Any, args: Sequence[Any], kwargs: Dict[str, Any], skip: int = 0
) -> Dict[str, Any]:
    """The other end supplies the first `skip` arguments."""
    return dict(zip(function.__code__.co_varnames[skip:], args), **kwargs)


def pack(header: wire.Header, values: Dict[str, Any]) -> wire.Message:
    """The value that is bytes travels as the payload."""
    name = next((name for name, value in values.items() if isinstance(value, bytes)), None)
    if name is None:
        return dict(header, values=values), b""
    return dict(header, values={**values, name: None}, payload=name), values[name]


def unpack(header: wire.Header, payload: bytes) -> Dict[str, Any]:
    values: Dict[str, Any] = header["values"]
    return {**values, header["payload"]: payload} if "payload" in header else values


def event(fields: Any) -> wire.Message:
    """`fields` is a NamedTuple."""
    return pack({"event": name_of(type(fields))}, fields._asdict())
