"""The live view: where the sweep stands, the latest step and loss, and rank 0's last lines."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections import deque
from collections.abc import Sequence

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from muster.cli.progress import Lines
from muster.core.durations import format_duration
from muster.core.record import RunRecord
from muster.core.text import printable
from muster.results import steplog
from muster.results.tables import format_cell

_OUTPUT_LINES = 8


class LiveView(Lines):
    def __init__(self) -> None:
        super().__init__()
        self._label = ""
        self._latest: steplog.Record = {}
        self._first_step: tuple[float, float] | None = None  # its number, and when it was seen
        self._left_in_run: float | None = None
        self._output: deque[str] = deque(maxlen=_OUTPUT_LINES)
        self._console = Console(stderr=True)
        self._live = Live(
            console=self._console,
            get_renderable=self._render,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def open(self) -> None:
        super().open()
        self._live.start()

    def close(self) -> None:
        super().close()
        with contextlib.suppress(OSError):
            self._live.stop()

    def write(self, text: str) -> None:
        self._console.print(Text(text), soft_wrap=True)

    def started(self, record: RunRecord) -> None:
        super().started(record)
        self._label = printable(record.run.label)

    def output(self, record: RunRecord, rank: int, lines: Sequence[str]) -> None:
        if rank == 0:
            self._output.extend(lines[-_OUTPUT_LINES:])
        for self._latest in steplog.records("\n".join(lines[-50:])):
            self._estimate(self._latest.get("step"), record.params.get("steps"))

    def finished(self, record: RunRecord) -> None:
        # A short job's output would otherwise be gone before anyone had read it.
        if self._output and not record.failure and not record.metrics:
            self.note("\n".join(f"  | {line}" for line in self._output))
        super().finished(record)
        self._label, self._latest, self._first_step, self._left_in_run = "", {}, None, None
        self._output.clear()

    def _estimate(self, step: object, steps: object) -> None:
        """A parameter called `steps` gives an estimate before any run has finished."""
        if not isinstance(step, float) or not isinstance(steps, int):
            return
        now = time.monotonic()
        first, then = self._first_step = self._first_step or (step, now)
        if first < step <= steps and now - then > 0.5:
            self._left_in_run = (steps - step) * (now - then) / (step - first)

    def _time_left(self) -> str:
        spent = time.monotonic() - self.began if self._label else 0
        if self.durations:
            each = statistics.fmean(self.durations)
        elif self._left_in_run is not None:
            each = spent + self._left_in_run
        else:
            return "time left not known yet"
        left = max(0, each - spent) + each * max(0, self.total - self.done - 1)
        return f"about {format_duration(round(left))} left"

    def _render(self) -> RenderableType:
        if not self.total:
            return Text("Connecting", style="dim")
        head = Table.grid(padding=(0, 2))
        tally = f"{self.done} done, {self.total - self.done} to go, {self._time_left()}"
        head.add_row(ProgressBar(self.total, self.done, width=20), Text(tally, style="bold"))
        rows: list[RenderableType] = [head]
        if label := self._label:
            latest = self._latest
            figures = [f"{k} {format_cell(latest[k])}" for k in ("step", "loss") if k in latest]
            elapsed = format_duration(round(time.monotonic() - self.began))
            rows.append(_clipped("  ".join([*figures, elapsed, label]), "cyan"))
            rows += [_clipped(f"  | {line}", "dim") for line in list(self._output)]
        return Group(*rows)


def _clipped(text: str, style: str) -> Text:
    return Text(text, style=style, no_wrap=True, overflow="ellipsis")
