"""Muster takes a list of machines to a reproduced multi-node training result."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from muster.core.version import VERSION as __version__

if TYPE_CHECKING:
    from muster.api import Interrupted, Result, State, cancel, detach, dry_run, restore, run, status
    from muster.core.errors import InputError, MusterError
    from muster.core.observer import Observer
    from muster.core.record import Failure, RunRecord
    from muster.results.verdict import Check

__all__ = [
    "Check",
    "Failure",
    "InputError",
    "Interrupted",
    "MusterError",
    "Observer",
    "Result",
    "RunRecord",
    "State",
    "__version__",
    "cancel",
    "detach",
    "dry_run",
    "restore",
    "run",
    "status",
]

_HOMES = {
    "Check": "results.verdict",
    "Failure": "core.record",
    "InputError": "core.errors",
    "MusterError": "core.errors",
    "Observer": "core.observer",
    "RunRecord": "core.record",
}


def __getattr__(name: str) -> Any:
    """Loaded when first used, so that each command starts with only what it needs."""
    if name not in __all__:
        raise AttributeError(f"module 'muster' has no attribute {name!r}")
    return getattr(importlib.import_module("muster." + _HOMES.get(name, "api")), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
