"""Formats that print a line of labelled fields for each step."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import ClassVar

from muster.results import cells
from muster.results.cells import Batch
from muster.results.formats.base import Reader

TOKENS_PER_GPU = ("tokens_per_s", "tokens_per_s_per_gpu")


class StepLines(Reader):
    """Lines with the same labels are converted a column at a time, which is what makes it quick."""

    step_line: ClassVar[re.Pattern[str]]  # no groups; it starts with a literal, to be found fast
    field: ClassVar[re.Pattern[str]]  # two groups: the label and the value
    renamed: ClassVar[dict[str, tuple[str, ...]]] = {}  # our names, by `field_name` of the label
    factors: ClassVar[dict[str, float]] = {}  # to our units, by the same

    def __init__(self) -> None:
        super().__init__()
        self._held: list[str] = []  # the latest line, as more may belong to it
        self._before = ""
        self._open_end = False

    def read(self, text: str) -> None:
        lines = self.lines(text, self._held)
        if not text.endswith("\n"):
            self._open_end = bool(self.step_line.search(text, text.rfind("\n") + 1))
        self._held = lines[-1:]
        if len(lines) > 1:
            self._before = lines[-2]
            self._take(lines[:-1])

    def finish(self) -> None:
        if self._open_end and self._held and self._partial(self._held[0]):
            self.sheet.section.status = "truncated"
            self.sheet.note("it is cut off in the middle of a line, which is left out")
        elif self._held:
            self._take(self._held)
        step, total = self.sheet.last.get("step"), self.sheet.last.get("steps")
        if isinstance(step, float) and isinstance(total, float) and step < total:
            self.sheet.note(f"it ends at step {step:,.0f} of {total:,.0f}")
            if self.sheet.section.status == "complete":
                self.sheet.section.status = "unfinished"

    def lines(self, text: str, held: list[str]) -> list[str]:
        """The step lines in `text`, after the one that is held from before."""
        return held + self.step_line.findall(text)

    def split(self, lines: Sequence[str]) -> list[str]:
        """Label, value, label, value and so on."""
        return list(itertools.chain.from_iterable(self.field.findall("\n".join(lines))))

    def columns(self, label: str, texts: Sequence[str]) -> Batch:
        name = cells.field_name(label)
        if name not in self.renamed:
            return {name: cells.column(texts)} if name else {}
        return dict.fromkeys(
            self.renamed[name], cells.column(texts, True, self.factors.get(name, 1))
        )

    def store(self, batch: Batch) -> None:
        self.sheet.add_steps(batch)

    def _take(self, lines: list[str]) -> None:
        flat = self.split(lines)
        width = len(flat) // len(lines)
        if width % 2 == 0 and flat[::2] == flat[:width:2] * len(lines):
            batch: Batch = {}
            for at in range(0, width, 2):
                for name, column in self.columns(flat[at], flat[at + 1 :: width]).items():
                    batch.setdefault(name, column)
            self.store(batch)
        elif len(lines) > 1:
            shapes = itertools.groupby(lines, lambda line: line.count(":") + line.count("="))
            groups = [list(group) for _, group in shapes]
            for group in groups if len(groups) > 1 else ([line] for line in lines):
                self._take(group)

    def _partial(self, line: str) -> bool:
        """Whether a last line with no line end is less than the one before it."""
        now, before = self.split([line]), self.split([self._before])
        if not now or not now[-1].strip() or line.rstrip().endswith((":", "=")):
            return True
        if not before or now[::2] != before[: len(now) : 2]:
            return False
        return len(now) < len(before) or any(c in before[-1] and c not in now[-1] for c in ".%")
