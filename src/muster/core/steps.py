"""The commands that go before and after a run."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

Place = Literal["first", "each", "login", "controller"]


@dataclass(frozen=True)
class Step:
    command: str = ""  # shell text, with slots as in Run.command
    on: Place = "first"
    once: bool = False  # skipped on a host where this text has succeeded
    activate: bool = True  # False leaves out conda and venv, so that the step can create them
    origin: str = field(default="", compare=False)  # the file and line, for messages
