"""Saving and resuming through torch.distributed.checkpoint.

A checkpoint is written under a temporary name and renamed once it is whole. Only then is the one
before it removed, so a kill at any moment leaves one to resume from. Where torch cannot write one,
the ranks save `Parts`.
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

from muster_workloads.trainer.mesh import local
from muster_workloads.trainer.parts import Parts, flush
from muster_workloads.world import World

_FORMAT = 1
_NAME = re.compile(r"step-(\d+)(\.part-\d+)?")
_TIME_SHARE = 0.05  # of the run, at most, when saving by the clock
_LEAST_SECONDS = 3.0
_GUESSED_BYTES_PER_S = 500e6  # until a save has been timed


class Checkpoints:
    """Every rank makes the same calls. `settings` are those that a resumed run must repeat. To
    resume from parts, it must repeat `layout` too."""

    def __init__(
        self,
        folder: Path,
        settings: dict[str, Any],
        layout: dict[str, Any],
        every: int | None,
        size: int,
        world: World,
        say: Callable[[str], None],
    ) -> None:
        self._folder, self._settings, self._every = folder, settings, every
        self._world, self._say = world, say
        self._layout, self._parts = layout, Parts(folder, world)
        self._in_parts = False
        self._wait_after(size / _GUESSED_BYTES_PER_S)

    def resume(self, state: dict[str, Tensor], last_step: int) -> tuple[int, str]:
        """Load the newest checkpoint into `state`. Returns its step, or 0, and that step's line."""
        steps = [int(name[1]) for name in self._names() if not name[2]]
        seen = [row[0] for row in self._world.gather([max(steps, default=0)])]
        (parts, highest), step = self._parts.newest(), int(max(seen))
        if parts and parts[0] <= step:
            parts = None
        step = parts[0] if parts else step
        if highest > step:
            self._say(f"warning: some ranks have no part of step {highest} in {self._folder}.")
        if not step:
            return 0, ""
        path = self._parts.path(*parts) if parts else self._folder / f"step-{step}"
        if not parts and min(seen) != step:
            raise SystemExit(f"not every rank sees {path}. Put it on storage that all nodes share.")
        if step > last_step:
            raise SystemExit(f"{path} is past --steps {last_step}. Raise that, or move it away.")
        if parts:
            note, tensors = self._parts.read(*parts)
            line = _line_of(note, self._settings | self._layout, path)
            for name, tensor in state.items():
                local(tensor).copy_(tensors[name])
        else:
            line = _line_of(_read_note(path), self._settings, path)
            _transfer("load", state, path)
        self._say(f"resumed from step {step} ({path})")
        return step, line

    def due(self, step: int, last_step: int) -> bool:
        """By the clock ranks may differ, so they go by rank 0's answer."""
        if self._every is None:
            return step < last_step and time.monotonic() >= self._next
        return self._every > 0 and (step % self._every == 0 or step == last_step)

    def save(self, state: dict[str, Tensor], step: int, line: str) -> None:
        began = time.monotonic()
        mark = int(self._world.gather([secrets.randbelow(1 << 23)])[0][0])
        note = {"format": _FORMAT, "step": step, "line": line, "settings": self._settings}
        if not self._in_parts and (obstacle := self._save_whole(state, note, step, mark)):
            self._say(f"each rank saves its own part, since {obstacle}.")
            self._in_parts = True
        if self._in_parts:
            self._parts.write(state, note | {"settings": self._settings | self._layout}, step, mark)
        self._say(f"saved step {step} in {time.monotonic() - began:.2f} s")
        self._wait_after(time.monotonic() - began)

    def _save_whole(
        self, state: dict[str, Tensor], note: dict[str, Any], step: int, mark: int
    ) -> str | None:
        """Returns why it could not."""
        part, first = self._folder / f"step-{step}.part-{mark}", self._world.rank == 0
        if first:
            self._remove(lambda name: bool(name[2]))
            part.mkdir(parents=True)
            (part / "trainer.json").write_text(json.dumps(note, indent=1))
            flush(part / "trainer.json")
        self._world.gather([0])  # the folder is there now
        if not (obstacle := self._obstacle(part)):
            _transfer("save", state, part)
            if first:
                flush(part)
                part.rename(self._folder / f"step-{step}")
                flush(self._folder)
        if first:
            self._remove(lambda name: bool(name[2]) or (not obstacle and int(name[1]) < step))
        return obstacle

    def _obstacle(self, part: Path) -> str | None:
        answers = self._world.gather([part.is_dir(), bool(importlib.util.find_spec("numpy"))])
        if not all(shared for shared, _ in answers):
            return f"the ranks do not share {self._folder}"
        return None if all(has for _, has in answers) else "torch needs NumPy to write a whole one"

    def _wait_after(self, seconds: float) -> None:
        self._next = time.monotonic() + max(_LEAST_SECONDS, seconds / _TIME_SHARE)

    def _names(self) -> list[re.Match[str]]:
        with contextlib.suppress(FileNotFoundError):
            return [name for name in map(_NAME.fullmatch, os.listdir(self._folder)) if name]
        return []

    def _remove(self, unwanted: Callable[[re.Match[str]], bool]) -> None:
        for name in filter(unwanted, self._names()):
            shutil.rmtree(self._folder / name[0], ignore_errors=True)


def _read_note(path: Path) -> Any:
    with contextlib.suppress(OSError, ValueError):
        return json.loads((path / "trainer.json").read_text())
    return None


def _line_of(note: Any, settings: dict[str, Any], path: Path) -> str:
    """The saved step's line, if the checkpoint was trained with `settings`."""
    try:
        known, saved, line = note["format"] == _FORMAT, dict(note["settings"]), note["line"]
    except (ValueError, KeyError, TypeError):
        known = False
    if not known:
        raise SystemExit(f"{path} is not a checkpoint that this trainer can read. Move it away.")
    for name, value in settings.items():
        if saved.get(name) != value:
            raise SystemExit(
                f"{path} was trained with {name} {saved.get(name)}, and this run has {value}. "
                "Repeat that setting, or give another --checkpoints."
            )
    return str(line)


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
