"""How a running experiment tells the outside what is going on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from muster.core.record import RunRecord


class Observer:
    """Hears of an experiment's progress. Override what you need, and never block: these methods
    are called by the loop that keeps the nodes' leases alive."""

    def note(self, message: str) -> None:
        """Something that the user should know."""

    def planned(self, to_run: Sequence[RunRecord], reused: Sequence[RunRecord]) -> None:
        """It is settled which runs are needed."""

    def started(self, record: RunRecord) -> None:
        """An attempt is about to start on `record.hosts`."""

    def output(self, record: RunRecord, rank: int, lines: Sequence[str]) -> None:
        """The first or last rank printed. A flood is thinned out; the log has all of it."""

    def finished(self, record: RunRecord) -> None:
        """A run has its final status and its metrics."""

    def copied(self, done: int, total: int) -> None:
        """`muster.sync` has sent this many bytes."""
