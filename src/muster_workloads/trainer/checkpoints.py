"""Saving and resuming through torch.distributed.checkpoint.

A checkpoint is written under a temporary name and renamed once it is whole. Only then is the one
before it removed, so a kill at any moment leaves one to resume from.
"""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import re
import secrets
import shutil
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from muster_workloads.world import World

_FORMAT = 1
_NAME = re.compile(r"step-(\d+)(\.part-\d+)?")
_TIME_SHARE = 0.05  # of the run, at most, when saving by the clock
_LEAST_SECONDS = 3.0
_GUESSED_BYTES_PER_S = 500e6  # until a save has been timed


class Checkpoints:
    """Every rank makes the same calls. `settings` are those that a resumed run must repeat."""

    def __init__(
        self,
        folder: Path,
        settings: dict[str, Any],
        every: int | None,
        size: int,
        world: World,
        say: Callable[[str], None],
    ) -> None:
        self._folder, self._settings, self._every = folder, settings, every
        self._world, self._say = world, say
        self._possible = True
        self._wait_after(size / _GUESSED_BYTES_PER_S)

    def resume(self, state: dict[str, Tensor], last_step: int) -> tuple[int, str]:
        """Load the newest checkpoint into `state`. Returns its step, or 0, and that step's line."""
        steps = [int(name[1]) for name in self._names() if not name[2]]
        seen = [row[0] for row in self._world.gather([max(steps, default=0)])]
        if not (step := int(max(seen))):
            return 0, ""
        path = self._folder / f"step-{step}"
        if min(seen) != step:
            raise SystemExit(f"not every rank sees {path}. Put it on storage that all nodes share.")
        if step > last_step:
            raise SystemExit(f"{path} is past --steps {last_step}. Raise that, or move it away.")
        line = self._read_note(path)
        _transfer("load", state, path)
        self._say(f"resumed from step {step} ({path})")
        return step, line

    def due(self, step: int, last_step: int) -> bool:
        """By the clock ranks may differ, so they go by rank 0's answer."""
        if self._every is None:
            return step < last_step and time.monotonic() >= self._next
        return self._every > 0 and (step % self._every == 0 or step == last_step)

    def save(self, state: dict[str, Tensor], step: int, line: str) -> bool:
        """Returns whether it could."""
        if not self._possible:
            return False
        began, first = time.monotonic(), self._world.rank == 0
        mark = int(self._world.gather([secrets.randbelow(1 << 23)])[0][0])
        part = self._folder / f"step-{step}.part-{mark}"
        if first:
            self._remove(lambda name: bool(name[2]))
            part.mkdir(parents=True)
            note = {"format": _FORMAT, "step": step, "line": line, "settings": self._settings}
            (part / "trainer.json").write_text(json.dumps(note, indent=1))
            _flush(part / "trainer.json")
        self._world.gather([0])  # the folder is there now
        if obstacle := self._obstacle(part):
            self._say(f"warning: no checkpoints are saved, since {obstacle}.")
            self._possible = False
        else:
            _transfer("save", state, part)
            if first:
                _flush(part)
                part.rename(self._folder / f"step-{step}")
                _flush(self._folder)
            self._say(f"saved step {step} in {time.monotonic() - began:.2f} s")
        if first:
            self._remove(lambda name: bool(name[2]) or (not obstacle and int(name[1]) < step))
        self._wait_after(time.monotonic() - began)
        return self._possible

    def _obstacle(self, part: Path) -> str | None:
        answers = self._world.gather([part.is_dir(), bool(importlib.util.find_spec("numpy"))])
        if not all(shared for shared, _ in answers):
            return f"the ranks do not share {self._folder}"
        return None if all(has for _, has in answers) else "torch needs NumPy to write them"

    def _wait_after(self, seconds: float) -> None:
        self._next = time.monotonic() + max(_LEAST_SECONDS, seconds / _TIME_SHARE)

    def _read_note(self, path: Path) -> str:
        try:
            note = json.loads((path / "trainer.json").read_text())
            known, saved, line = note["format"] == _FORMAT, dict(note["settings"]), note["line"]
        except (OSError, ValueError, KeyError, TypeError):
            known = False
        if not known:
            raise SystemExit(
                f"{path} is not a checkpoint that this trainer can read. Move it away."
            )
        for name, value in self._settings.items():
            if saved.get(name) != value:
                raise SystemExit(
                    f"{path} was trained with {name} {saved.get(name)}, and this run has {value}. "
                    "Repeat that setting, or give another --checkpoints."
                )
        return str(line)

    def _names(self) -> list[re.Match[str]]:
        with contextlib.suppress(FileNotFoundError):
            return [name for name in map(_NAME.fullmatch, os.listdir(self._folder)) if name]
        return []

    def _remove(self, unwanted: Callable[[re.Match[str]], bool]) -> None:
        for name in filter(unwanted, self._names()):
            shutil.rmtree(self._folder / name[0], ignore_errors=True)


def _transfer(verb: str, state: dict[str, Tensor], path: Path) -> None:
    from torch.distributed import checkpoint

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # torch's own use of torch.load
        try:
            getattr(checkpoint, verb)(state, checkpoint_id=path)
        except checkpoint.CheckpointException as error:  # type: ignore[attr-defined]
            rank, (cause, _) = min(error.failures.items())
            advice = " If it is damaged, move it away." * (verb == "load")
            reason = f"{type(cause).__name__}: {str(cause).rstrip('.')}"
            raise SystemExit(f"rank {rank} cannot {verb} {path}: {reason}.{advice}") from None


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
