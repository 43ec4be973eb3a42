"""Sampling the accelerators while an attempt runs."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from muster.core.manifest import Run
from muster.fleet.node import Node


class Sampler:
    """Use it with `async with`. `summary` has the attempt's figures afterwards."""

    def __init__(self, nodes: Sequence[Node], run: Run, folder: Path) -> None:
        self.summary: dict[str, float] = {}

    async def __aenter__(self) -> Sampler:
        return self

    async def __aexit__(self, *_: object) -> None:
        pass
