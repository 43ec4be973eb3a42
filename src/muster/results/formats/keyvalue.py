"""Muster's own lines, which any job may print: `step=3 loss=2.5` and `result: score=0.9`."""

from __future__ import annotations

import re
from collections.abc import Sequence

from muster.results import cells
from muster.results.cells import Batch
from muster.results.formats.steplines import StepLines
from muster.results.names import COMMON

_PAIRS = r"(?:[ \t]+[A-Za-z_][\w./]*=\S*)+"
_RESULT = re.compile(rf"result:(?<![\w-]result:)({_PAIRS})")


class KeyValue(StepLines):
    names = ("muster",)
    markers = ("step=", "result: ")
    # Not `--max-step=5`, nor `warmup_step=5`.
    step_line = re.compile(rf"step=(?<![\w-]step=)\d{{1,18}}{_PAIRS}")
    field = re.compile(r"([^\s=]+)=(\S*)")

    def read(self, text: str) -> None:
        if self.read_alike(text, "step=", refused=("result:",)):
            return
        super().read(text)
        for pairs in _RESULT.findall(text):
            found = ((name, cells.cell(value)) for name, value in self.field.findall(pairs))
            if figures := {name: value for name, value in found if isinstance(value, float)}:
                self.sheet.add_figures(figures)

    def split(self, lines: Sequence[str]) -> list[str]:
        text = " ".join(lines)
        flat = text.replace("=", " ").split()
        plain = len(flat) == 2 * text.count("=") == 2 * text.count(" ") + 2
        return flat if plain and "\t" not in text else super().split(lines)

    def columns(self, label: str, texts: Sequence[str]) -> Batch:
        column = cells.column(texts, numbers_only=label in COMMON and label != "collective")
        if isinstance(column, list):
            bare = [cells.cell(c.rstrip(",;")) if isinstance(c, str) else c for c in column]
            column = cells.packed(bare)
        return {label: column}
