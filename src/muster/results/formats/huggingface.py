"""Hugging Face's Trainer: `{'loss': 2.98, 'learning_rate': 4e-05, 'epoch': 0.16}`, with no step."""

from __future__ import annotations

import itertools
import math
import re

from muster.results import cells
from muster.results.cells import Batch, Record
from muster.results.formats.steplines import StepLines


class HuggingFace(StepLines):
    names = ("hf-trainer",)
    markers = ("{'loss': ", "{'train_runtime': ", "{'eval_")
    step_line = re.compile(r"\{'(?:loss|train_runtime|eval_\w{1,80})': [^{}\n]*\}?")
    # Version 5 quotes the numbers, and some versions leave one as `tensor(1.5, device='cuda:0')`.
    field = re.compile(r"'([^',\n]{1,100})': (?:'|tensor\(|np\.float\d\d\()?([^,')}\n]*)")

    def __init__(self) -> None:
        super().__init__()
        self._ended = False

    def lines(self, text: str, held: list[str]) -> list[str]:
        """The first rank of each node may print the same line."""
        lines = super().lines(text, held)
        if lines and not lines[-1].endswith("}") and not text.endswith("\n"):
            self.cut_in_a_line()
        return [line for line, _ in itertools.groupby(lines) if line.endswith("}")]

    def store(self, batch: Batch) -> None:
        if "loss" in batch:
            if self._ended:
                self.sheet.begin()
            self._ended = False
            self.sheet.add_steps(batch)
            # It leaves NaN losses out of the mean that it prints, which is 0 once all are NaN.
            pairs = zip(batch["loss"], batch.get("grad_norm", ()), strict=False)
            if 0.0 in batch["loss"] and any(loss == 0 and _is_nan(norm) for loss, norm in pairs):
                self.sheet.problem("the loss is NaN, which it prints as 0 beside a NaN grad_norm")
        else:
            for record in cells.rows(batch):
                self._other(record)

    def finish(self) -> None:
        self._open_end = False  # a line is whole if it has its brace
        super().finish()
        if len(self.sheet) and not self._ended and self.sheet.section.status == "complete":
            self.sheet.section.status = "unfinished"
            self.sheet.note("it has no final summary, so it is cut off or still running")

    def _other(self, record: Record) -> None:
        figures = {name: value for name, value in record.items() if isinstance(value, float)}
        if "train_runtime" in figures:
            self._ended = True
            for name in ("samples", "tokens"):
                if rate := figures.get(f"train_{name}_per_second"):
                    figures[f"{name}_per_s"] = rate
            if rate := figures.get("train_steps_per_second"):
                figures["step_time_ms"] = 1000 / rate
                if 0 < rate < 0.05:  # it is rounded to three decimals
                    self.sheet.note(f"its step time is only good to within {0.0005 / rate:.0%}")
        elif self.sheet.last.get("epoch") == record.get("epoch"):
            self.sheet.last.update(record)
        self.sheet.add_figures(figures)


def _is_nan(value: object) -> bool:
    return isinstance(value, float) and math.isnan(value)
