"""torchtitan: `step: 10  loss: 3.43  memory: 68.57GiB(86.69%)  tps: 6,785  mfu: 39.73%`."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Sequence

from muster.results import cells
from muster.results.cells import Batch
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

    def read(self, text: str) -> None:
        if self.read_alike(text, "step:", refused=("validate",)):
            return
        if "validate step:" in text:
            for printed in _VALIDATION.findall(text):
                if (loss := cells.leading_number(printed)) is not None:
                    self.sheet.add_figures({"validation_loss": loss})
            text = _VALIDATION.sub("", text)
        super().read(text)

    def split(self, lines: Sequence[str]) -> list[str]:
        text = "\n".join(lines)
        text = _COLOUR.sub("", text) if "[" in text else text
        flat = text.replace(": ", " ").split()
        first = super().split([text.partition("\n")[0]])
        plain = len(flat) == len(first) * len(lines) and flat[: len(first)] == first
        return flat if plain else super().split([text])

    def columns(self, label: str, texts: Sequence[str]) -> Batch:
        """Without their units, whole columns convert at once."""
        if label == "memory":
            parts = " ".join(texts).replace("GiB(", " ").replace("%)", "").split(" ")
            if len(parts) != 2 * len(texts):
                parts = [part for text in texts for part in text.partition("(")[::2]]
            share = {"memory_percent": cells.column(parts[1::2], True)}
            return super().columns(label, parts[::2]) | share
        joined = " ".join(texts)
        if label in self.renamed and ("," in joined or "%" in joined):
            texts = joined.replace(",", "").replace("%", "").split(" ")
        batch = super().columns(label, texts)
        # Only a pipeline's last stage has a loss. The others print -1, or its sum over their ranks.
        if label == "loss" and "-" in joined:
            real = [None if _is_placeholder(loss) else loss for loss in batch["loss"]]
            return {"loss": cells.packed(real)} if real.count(None) < len(real) else {}
        return batch

    def store(self, batch: Batch) -> None:
        """Every rank prints each step, with the same loss, and not always in turn."""
        steps, losses = cells.numbers(batch.get("step", ())), batch.get("loss")
        known = [step for step, _ in self._recent if isinstance(step, float)]
        if steps and steps[0] > max(known, default=-1) and cells.rising(steps):
            self._recent.extend(zip(steps[-_LAG:], (losses or [None] * _LAG)[-_LAG:], strict=False))
            self.sheet.add_steps(batch)
            return
        for record in cells.rows(batch):
            step, loss = seen = record.get("step"), record.get("loss")
            again = seen in self._recent or (step, None) in self._recent
            again = again or (loss is None and any(step == other for other, _ in self._recent))
            if again and step != self._recent[-1][0]:
                self.sheet.section.repeated += 1
                continue
            if not again:
                self._recent.append(seen)
            self.sheet.add_step(record)


def _is_placeholder(loss: object) -> bool:
    return isinstance(loss, float) and loss < 0 and loss.is_integer()
