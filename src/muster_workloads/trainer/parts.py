"""Checkpoints for ranks that share no folder: each saves its own part where it is.

The parts of one save have one mark. A rank removes its older parts only when every rank has the new
one, so a kill at any moment leaves a whole set.
"""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from muster_workloads.trainer.mesh import local
from muster_workloads.world import World


class Parts:
    """Every rank makes the same calls."""

    def __init__(self, folder: Path, world: World) -> None:
        self._folder, self._world = folder, world

    def newest(self) -> tuple[tuple[int, int] | None, int]:
        """The step and mark of the last save of which every rank has its part, and the last step
        of which any has."""
        own = self._own()
        counts = self._world.gather([len(own), max(own, default=(0, 0))[0]], torch.int64)
        highest = int(max(row[1] for row in counts))
        for index in range(int(counts[0][0])):
            offer = own[index] if self._world.rank == 0 else (0, 0)
            step, mark = map(int, self._world.gather(offer, torch.int64)[0])
            if all(has for (has,) in self._world.gather([(step, mark) in own])):
                return (step, mark), highest
        return None, highest

    def path(self, step: int, mark: int) -> Path:
        return self._folder / f"rank-{self._world.rank}-step-{step}-{mark}.pt"

    def read(self, step: int, mark: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The note, and the tensors."""
        path = self.path(step, mark)
        try:
            saved = torch.load(path, map_location="cpu", weights_only=True)
            return saved["note"], saved["state"]
        except Exception as error:  # torch has no class for a damaged file
            raise SystemExit(
                f"cannot load {path}: {error}. If it is damaged, move it away."
            ) from None

    def write(self, state: dict[str, Tensor], note: dict[str, Any], step: int, mark: int) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        scratch = self._folder / f"rank-{self._world.rank}.part"
        # Copies, since a view would take all of its base along.
        tensors = {name: local(tensor).to("cpu", copy=True) for name, tensor in state.items()}
        with scratch.open("wb") as file:
            torch.save({"note": note, "state": tensors}, file)
        flush(scratch)
        scratch.rename(self.path(step, mark))
        flush(self._folder)
        self._world.gather([0])
        # Later steps stay: the host that has their missing part may come back.
        for other in self._own():
            if other[0] <= step and other != (step, mark):
                self.path(*other).unlink()

    def _own(self) -> list[tuple[int, int]]:
        """Newest first."""
        pattern = re.compile(rf"rank-{self._world.rank}-step-(\d+)-(\d+)\.pt")
        with contextlib.suppress(FileNotFoundError):
            names = filter(None, map(pattern.fullmatch, os.listdir(self._folder)))
            return sorted(((int(name[1]), int(name[2])) for name in names), reverse=True)
        return []


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
