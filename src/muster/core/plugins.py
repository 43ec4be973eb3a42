"""Other packages' log formats and checks: those installed here, or those that travelled along."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

FORMATS, CHECKS = "muster.formats", "muster.checks"
SKIP_VARIABLE = "MUSTER_SKIP_PLUGINS"

# A controller that travelled has its sender's plug-ins, whatever is installed where it runs.
carried: list[EntryPoint] | None = None


def find(group: str) -> list[EntryPoint]:
    if carried is not None:
        return [point for point in carried if point.group == group]
    from importlib.metadata import entry_points  # slow, so only when it is needed

    skipped = [name.strip() for name in os.environ.get(SKIP_VARIABLE, "").split(",")]
    return [point for point in entry_points(group=group) if point.name not in skipped]


def is_quick(check: object) -> bool:
    """Whether `muster run` does this check too."""
    return bool(getattr(check, "quick", False))
