"""What a step came to on one host."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from muster.core.errors import HostError

Status = Literal["changed", "unchanged", "skipped", "failed"]


@dataclass(frozen=True)
class StepOutcome:
    status: Status
    message: str = ""  # why it failed or was skipped, or a warning
    changes: tuple[str, ...] = ()  # what was changed, or would be
    commands: tuple[str, ...] = ()  # what is left for root to run
    needs_root: bool = False  # it was skipped for that reason, and so is still to do

    @classmethod
    def of(cls, *changes: str) -> StepOutcome:
        return cls("changed" if changes else "unchanged", changes=changes)

    @classmethod
    def failure(cls, error: HostError) -> StepOutcome:
        return cls("failed", error.account)

    def then(self, later: StepOutcome) -> StepOutcome:
        """The outcome of a step that has two parts."""
        order: list[Status] = ["failed", "changed", "skipped", "unchanged"]
        return StepOutcome(
            min(self.status, later.status, key=order.index),
            " ".join(filter(None, (self.message, later.message))),
            self.changes + later.changes,
            self.commands + later.commands,
            self.needs_root or later.needs_root,
        )


class Skip(Exception):
    """The step does not apply to this host. The text says why."""
