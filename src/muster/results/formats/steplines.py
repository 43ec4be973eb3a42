"""Formats that print a line of labelled fields for each step."""

from __future__ import annotations

import math
import re
from typing import ClassVar

from muster.results import cells, units
from muster.results.cells import Record
from muster.results.formats.base import Reader
from muster.results.names import is_loss

TOKENS_PER_GPU = ("tokens_per_s_per_gpu",)


class StepLines(Reader):
    step_line: ClassVar[re.Pattern[str]]  # no groups
    field: ClassVar[re.Pattern[str]]  # two groups: the label and the value
    renamed: ClassVar[dict[str, tuple[str, ...]]] = {}  # our names, by `field_name` of the label
    factors: ClassVar[dict[str, float]] = {}  # to our units, by the same

    def __init__(self) -> None:
        super().__init__()
        self._before = ""  # the latest step line

    def read(self, text: str) -> None:
        whole, _, open_end = text.rpartition("\n")
        super().read(whole)
        match = self.step_line.search(open_end)
        if match and self.partial(match[0]) and not self.shows_bad_loss(match[0]):
            self.sheet.section.status = "truncated"
            self.sheet.note("it is cut off in the middle of a line, which is left out")
        else:
            self.line(open_end)

    def line(self, line: str) -> None:
        for found in self.step_line.findall(line):
            self.take(found)
            self._before = found

    def take(self, line: str) -> None:
        """One match of `step_line`."""
        self.sheet.add_step(self.record(line))

    def finish(self) -> None:
        step, total = self.sheet.last.get("step"), self.sheet.last.get("steps")
        if isinstance(step, float) and isinstance(total, float) and step < total:
            self.sheet.note(f"it ends at step {step:,.0f} of {total:,.0f}")
            if self.sheet.section.status == "complete":
                self.sheet.section.status = "unfinished"

    def pairs(self, line: str) -> list[tuple[str, str]]:
        """Each label, with the text of its value."""
        return self.field.findall(line)

    def record(self, line: str) -> Record:
        record: Record = {}
        for label, text in self.pairs(line):
            for name, value in self.values(label, text).items():
                record.setdefault(name, value)
        return record

    def values(self, label: str, text: str) -> Record:
        """What one field adds to its record."""
        name = cells.field_name(label)
        ours, factor = self.renamed.get(name, (name,)), self.factors.get(name)
        value = units.read(text, name if factor else ours[0])
        if factor and isinstance(value, float):
            value = cells.scaled(value, factor)
        return {} if value is None or not name else dict.fromkeys(ours, value)

    def partial(self, line: str) -> bool:
        """Whether a last line with no line end is less than the one before it."""
        if self.ended_well:
            return False
        now, before = self.pairs(line), self.pairs(self._before)
        if not now or not now[-1][1].strip() or line.rstrip().endswith((":", "=")):
            return True
        if [label for label, _ in now] != [label for label, _ in before[: len(now)]]:
            return False
        last = now[-1][1].strip()
        shorter = last[-1].isdigit() and any(c in before[-1][1] and c not in last for c in ".%")
        return len(now) < len(before) or shorter

    def shows_bad_loss(self, line: str) -> bool:
        """Such a line counts even if it is not whole."""
        fields = self.record(line).items()
        return any(isinstance(v, float) and not math.isfinite(v) and is_loss(n) for n, v in fields)
