"""Formats that print a line of labelled fields for each step."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import ClassVar

from muster.results import cells
from muster.results.cells import Batch
from muster.results.formats.base import Reader
from muster.results.formats.shape import Shape

TOKENS_PER_GPU = ("tokens_per_s", "tokens_per_s_per_gpu")
_MANY = 200  # step lines in a block; with fewer, making a pattern for them would not pay
_LEARNING = 4  # a shape has paid for itself after this many blocks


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
        self._sample: list[str] = []  # the step lines of the latest block, if they fill much of it
        self._varying: set[str] = set()  # labels
        self._shape: Shape | None = None
        self._fields: list[tuple[str, str | None]] = []  # the shape's; a gap has no value
        self._credit = 4 * _LEARNING  # a log whose shape keeps changing uses it up

    def read(self, text: str) -> None:
        lines = self.lines(text, self._held)
        if not text.endswith("\n"):
            self._open_end = bool(self.step_line.search(text, text.rfind("\n") + 1))
        self._held = lines[-1:]
        dense = len(lines) > _MANY and len(lines) * len(lines[-1]) > len(text) / 4
        self._sample = lines if dense else []
        if len(lines) > 1:
            self._before = lines[-2]
            self._take(lines[:-1])

    def read_alike(self, text: str, opening: str, refused: Sequence[str]) -> bool:
        """A quicker `read`, for step lines that all have the shape of those in the block before.

        If they do not, or `text` has one of the `refused` words, it takes nothing and returns
        False. `opening` is the literal with which `step_line` starts.
        """
        if self._sample and self._credit > 0:
            self._credit -= _LEARNING
            self._shape = self._learn(self._sample, opening)
        self._sample = []
        if not self._shape or not text.endswith("\n"):
            return False
        gaps = self._shape.read("\n".join([*self._held, text]), refused)
        if not gaps or len(gaps[0]) < 2:
            self._shape = None
            return False
        self._credit += 1
        self._before, self._held = self._shape.line(gaps, -2), [self._shape.line(gaps, -1)]
        size, texts = len(gaps[0]) - 1, iter(gaps)
        self._store_columns(
            self.columns(label, next(texts)[:size])
            if value is None
            else {
                name: cells.repeated(c[0], size) for name, c in self.columns(label, [value]).items()
            }
            for label, value in self._fields
        )
        return True

    def finish(self) -> None:
        if self._open_end and self._held and self._partial(self._held[0]):
            self.cut_in_a_line()
        elif self._held:
            self._take(self._held)
        step, total = self.sheet.last.get("step"), self.sheet.last.get("steps")
        if isinstance(step, float) and isinstance(total, float) and step < total:
            self.sheet.note(f"it ends at step {step:,.0f} of {total:,.0f}")
            if self.sheet.section.status == "complete":
                self.sheet.section.status = "unfinished"

    def cut_in_a_line(self) -> None:
        self.sheet.section.status = "truncated"
        self.sheet.note("it is cut off in the middle of a line, which is left out")

    def lines(self, text: str, held: list[str]) -> list[str]:
        """The step lines in `text`, after the one that is held from before."""
        return held + self.step_line.findall(text)

    def split(self, lines: Sequence[str]) -> list[str]:
        """Label, value, label, value and so on."""
        return list(itertools.chain.from_iterable(self.field.findall("\n".join(lines))))

    def fields(self, line: str) -> Iterable[re.Match[str]]:
        """Where in `line` the labels and the values are."""
        return self.field.finditer(line)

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
            places = range(0, width, 2)
            self._store_columns(self.columns(flat[at], flat[at + 1 :: width]) for at in places)
        elif len(lines) > 1:
            shapes = itertools.groupby(lines, lambda line: line.count(":") + line.count("="))
            groups = [list(group) for _, group in shapes]
            for group in groups if len(groups) > 1 else ([line] for line in lines):
                self._take(group)

    def _store_columns(self, parts: Iterable[Batch]) -> None:
        batch: Batch = {}
        for part in parts:
            for name, column in part.items():
                batch.setdefault(name, column)
        self.store(batch)

    def _learn(self, lines: list[str], opening: str) -> Shape | None:
        line, found = lines[-1], list(self.fields(lines[-1]))
        labels, values = [match[1] for match in found], [match[2] for match in found]
        flat = self.split([line])
        if not line.startswith(opening) or (flat[::2], flat[1::2]) != (labels, values):
            return None
        seen = self.split(lines)
        others = set(zip(seen[::2], seen[1::2], strict=False)) - {m.groups() for m in found}
        self._varying |= {label.lstrip("\n") for label, _ in others} & set(labels)
        self._fields = [(m[1], None if m[1] in self._varying else m[2]) for m in found]
        return Shape(line, opening, [m.span(2) for m in found if m[1] in self._varying])

    def _partial(self, line: str) -> bool:
        """Whether a last line with no line end is less than the one before it."""
        now, before = self.split([line]), self.split([self._before])
        if not now or not now[-1].strip() or line.rstrip().endswith((":", "=")):
            return True
        if not before or now[::2] != before[: len(now) : 2]:
            return False
        return len(now) < len(before) or any(c in before[-1] and c not in now[-1] for c in ".%")
