"""What was seen of one attempt."""

from __future__ import annotations

import signal
from dataclasses import dataclass, field

from muster.core.errors import HostError


@dataclass
class Exit:
    host: str
    rank: int
    status: int  # minus N for signal N
    asked: bool = False  # Muster was already ending the job
    tail: bytes = b""

    @property
    def signal(self) -> signal.Signals | None:
        """The shell reports a child's signal N as 128 + N."""
        number = -self.status if self.status < 0 else self.status - 128
        return signal.Signals(number) if number in set(signal.Signals) else None


@dataclass
class Outcome:
    exits: list[Exit] = field(default_factory=list)  # in the order that they reached us
    host_errors: list[HostError] = field(default_factory=list)
    unkillable: list[HostError] = field(default_factory=list)
    torchrun_nodes: dict[str, int] = field(default_factory=dict)  # as in Attempt
    timed_out: bool = False
    cancelled: bool = False

    @property
    def failures(self) -> list[Exit]:
        """The ranks that failed by themselves."""
        return [exit for exit in self.exits if exit.status != 0 and not exit.asked]
