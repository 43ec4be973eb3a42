"""torchtitan: `step: 10  loss: 3.43  memory: 68.57GiB(86.69%)  tps: 6,785  mfu: 39.73%`."""

from __future__ import annotations

import re
from collections import deque

from muster.results.cells import Record
from muster.results.formats.steplines import TOKENS_PER_GPU, StepLines

# A log collector may drop the escape character and leave the rest of a colour.
_COLOUR = re.compile(r"(?:\^\[|#033|\\x1b|\\033)?\[\d{1,3}(?:;\d{1,3}){0,5}m")
_VALIDATION = re.compile(r"validate step: +\d+ [^:\n]{0,40}loss: +(\S+).*")
_LAG = 16  # steps by which one rank's output may trail another's


class Torchtitan(StepLines):
    names = ("torchtitan",)
    markers = ("GiB(",)
    step_line = re.compile(r"step:[ \t]+\d{1,18}\s[^:\n]{0,40}loss:.*")
    field = re.compile(r"\b([A-Za-z_]\w*):[ \t]+(\S+)")
    renamed = {
        **{name: (name,) for name in ("step", "loss", "mfu")},
        **dict.fromkeys(("tps", "wps"), TOKENS_PER_GPU),
        "memory": ("memory_gib",),
        "tflops": ("tflops_per_gpu",),
    }

    def __init__(self) -> None:
        super().__init__()
        self._recent: deque[tuple[object, object]] = deque(maxlen=_LAG)

    def line(self, line: str) -> None:
        if match := _VALIDATION.search(line):
            self.sheet.add_figures(self.values("validation_loss", _COLOUR.sub("", match[1])))
        else:
            super().line(line)

    def pairs(self, line: str) -> list[tuple[str, str]]:
        return super().pairs(_COLOUR.sub("", line))

    def values(self, label: str, text: str) -> Record:
        values = super().values(label, text)
        if label == "memory":
            return values | super().values("memory_percent", text.partition("(")[2].rstrip(")"))
        # Only a pipeline's last stage has a loss. The others print -1, or its sum over their ranks.
        return {} if _is_placeholder(values.get("loss")) else values

    def take(self, line: str) -> None:
        """Every rank prints each step, with the same loss, and not always in turn."""
        record = self.record(line)
        step, loss = seen = record.get("step"), record.get("loss")
        again = seen in self._recent or (step, None) in self._recent
        again = again or (loss is None and any(step == other for other, _ in self._recent))
        if again and step != self._recent[-1][0]:
            self.sheet.section.repeated += 1
            return
        if not again:
            self._recent.append(seen)
        self.sheet.add_step(record)


def _is_placeholder(loss: object) -> bool:
    return isinstance(loss, float) and loss < 0 and loss.is_integer()
