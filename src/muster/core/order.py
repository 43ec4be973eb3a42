"""What a run needs of `muster net path`'s findings."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field


@dataclass(frozen=True)
class HostOrder:
    """The content of the file that `network.order` names."""

    source: str = ""  # the file, for messages
    ring: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()  # known to the file, but not in its ring
    slow_hosts: tuple[str, ...] = ()
    # The slower direction of each measured pair, under one of its two hosts. Links that are not
    # slow all have the same figure, so that noise cannot reorder a run's hosts.
    gb_s: dict[str, dict[str, float]] = field(default_factory=dict)

    def has_broken_link(self, names: Collection[str]) -> bool:
        rows = (self.gb_s.get(name, {}) for name in names)
        return any(not rate and other in names for row in rows for other, rate in row.items())
