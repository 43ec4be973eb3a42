"""A run on its nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from muster.core.manifest import Run
from muster.fleet.node import Node
from muster.launch.placement import Placement


@dataclass(frozen=True)
class Stage:
    run: Run  # as the nodes get it
    original: Run  # before its paths were led into a copy of the code
    nodes: Sequence[Node]
    placement: Placement
    logs_in_place: bool
    on_lost: Callable[[Node], None] = lambda node: None
    copy: str = ""  # Muster's own copy of the code, if it runs in one
