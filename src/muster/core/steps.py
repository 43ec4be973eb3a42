"""The commands that go before and after a run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

Place = Literal["first", "each", "login", "controller"]


@dataclass(frozen=True)
class Step:
    command: str = ""  # shell text, with slots as in Run.command
    on: Place = "first"
    once: bool = False  # skipped on a host where this text has succeeded
    activate: bool = True  # False leaves out conda and venv, so that the step can create them
    always: bool = False  # an `after` step that also follows a failure
    timeout: float | None = None
    inputs: tuple[str, ...] = ()  # paths; the step runs again when one of them changes
    name: str = ""  # `before-1`, which is also the folder of its logs
    origin: str = field(default="", compare=False)  # the file and line, for messages

    @property
    def on_nodes(self) -> bool:
        return self.on in ("first", "each")

    def __str__(self) -> str:
        return f"step {self.name} ({self.origin})"


def around_nodes(before: Sequence[Step], after: Sequence[Step]) -> list[Sequence[Step]]:
    """The steps in four parts: those that need no nodes yet, the rest of `before`, the first of
    `after`, and those that need the nodes no more."""
    first = next((n for n, step in enumerate(before) if step.on_nodes), len(before))
    last = max((n + 1 for n, step in enumerate(after) if step.on_nodes), default=0)
    return [before[:first], before[first:], after[:last], after[last:]]
