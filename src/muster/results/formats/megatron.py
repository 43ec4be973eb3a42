"""Megatron-LM and its forks, Megatron-DeepSpeed and GPT-NeoX: fields between bars."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from muster.results import cells
from muster.results.cells import Batch
from muster.results.formats.steplines import TOKENS_PER_GPU, StepLines

_COUNTER = r"iteration[ \t]+\d{1,18}/[ \t]*\d{1,18} \|.*"
_RATE = r"samples/sec: *[\w.]{1,30} \| "  # GPT-NeoX begins with it
_NEOX_LINE = re.compile(_RATE + _COUNTER)
_EITHER_LINE = re.compile(f"(?:{_RATE})?{_COUNTER}")
_PLAIN_LINE = re.compile(r"(?:[^|:]*:[^|:]*\|)+")
_TIMERS = re.compile(r"time \(ms\) \|( .*)")
_MEMORY = re.compile(r"\| max allocated: (\d{1,12}(?:\.\d*)?)")
_BRIDGE_MEMORY = re.compile(r"\| mem-max-allocated-gigabytes: (\d{1,12}(?:\.\d*)?)")
_VALIDATION = re.compile(
    r"validation (?:loss|results) at ([^|\n]{0,80})\| (?:lm.loss value|LM loss): (\S+)"
)
_BARE_FIELD = re.compile(r"\| ([a-zA-Z][\w ]{0,40}) ([-\d][\w.+-]{0,30}|NAN|INF|nan|inf) (?=\|)")
_TIME = "elapsed time per iteration"
# Each fork has its own words for these two.
_RATE_PER_GPU = re.compile(r"tflop|tok(?:ens)?_(?:per_)?(?:gpu_(?:per_)?)?s(?:ec|econd)?(?:_|$)")
_DEEPSPEED_FIELDS = {"tflops", "samples_per_second", "consumed_tokens", "actual_seqlen"}
# Words of all that `read`, `lines` and `split` look for besides plain step lines.
_ASIDES = (
    "DeepSpeed info",
    "allocated",
    "validation",
    "samples/",
    "time (ms) |",
    "| learning rate ",
)


class Megatron(StepLines):
    names = ("megatron-lm", "megatron-deepspeed", "gpt-neox")
    markers = (_TIME, "memory (MB) | allocated", "memory (GB) | mem-", "DeepSpeed info: version")
    step_line = re.compile(_COUNTER)
    field = re.compile(r"(?<![^|\n])([^|:\n]*):([^|\n]*)")
    renamed = {
        **dict.fromkeys(("lm_loss", "loss"), ("loss",)),
        "elapsed_time_per_iteration_ms": ("step_time_ms",),
        "elapsed_time_per_iteration_s": ("step_time_ms",),
        **dict.fromkeys(("samples_per_second", "samples_sec"), ("samples_per_s",)),
        **dict.fromkeys(("tokens_per_second", "tokens_sec", "tokens_s"), ("tokens_per_s",)),
        "tokens_per_gpu_per_second_tgs": TOKENS_PER_GPU,
        **dict.fromkeys(("tflops", "throughput_per_gpu_tflop_s_gpu"), ("tflops_per_gpu",)),
        "mfu": ("mfu",),
        "number_of_skipped_iterations": ("skipped_iterations",),
        "number_of_nan_iterations": ("nan_iterations",),
    }
    factors = {"elapsed_time_per_iteration_s": 1000}
    _nan = False

    def read(self, text: str) -> None:
        if self.read_alike(text, "iteration", refused=_ASIDES):
            return
        super().read(text)
        if self.sheet.format == "megatron-lm" and "DeepSpeed info: version" in text:
            self.sheet.format = "megatron-deepspeed"
        if "| max allocated: " in text and (peaks := _MEMORY.findall(text)):
            self.sheet.add_figures({"memory_gib": max(map(float, peaks)) / 1024})
        if "memory (GB) | " in text and (peaks := _BRIDGE_MEMORY.findall(text)):
            self.sheet.add_figures({"memory_gib": max(map(float, peaks)) * 1e9 / 2**30})
        for when, printed in _VALIDATION.findall(text) if "validation " in text else ():
            if (loss := cells.leading_number(printed)) is not None:
                self.sheet.add_figures({"test_loss" if "test" in when else "validation_loss": loss})

    def finish(self) -> None:
        super().finish()
        if self._nan:
            self.sheet.problem("the loss is NaN in some iterations, which it skipped")

    def store(self, batch: Batch) -> None:
        # With a NaN loss it prints no loss, and only counts the iteration.
        self._nan |= any(cells.numbers(batch.get("nan_iterations", ())))
        super().store(batch)

    def lines(self, text: str, held: list[str]) -> list[str]:
        pattern = self.step_line
        if "samples/sec: " in text:
            only_neox = text.count("samples/sec: ") == text.count(_TIME)
            pattern = _NEOX_LINE if only_neox else _EITHER_LINE
        if "time (ms) | " not in text:
            return held + pattern.findall(text)
        # The timers of a step follow it on a line of their own.
        found = [(m.start(), m[0], False) for m in pattern.finditer(text)]
        found += [(m.start(), m[1], True) for m in _TIMERS.finditer(text)]
        lines = list(held)
        for _, line, timers in sorted(found):
            if not timers:
                lines.append(line)
            elif lines and " ms:" not in lines[-1] and "-setup" not in line:
                lines[-1] = f"{lines[-1].rstrip('| ')} |{line.replace(':', ' ms:')} |"
        return lines

    def split(self, lines: Sequence[str]) -> list[str]:
        def labelled(text: str) -> str:
            text = text.replace("\niteration ", "\niteration:")
            return text.replace("| iteration ", "| iteration:") if "samples/" in lines[0] else text

        if "| learning rate " in lines[0]:  # the first release put no colon after most labels
            lines = [_BARE_FIELD.sub(r"| \1: \2 ", line) for line in lines]
        text = labelled("\n" + "\n".join(lines))
        if len(lines) > 1 and _PLAIN_LINE.fullmatch(labelled("\n" + lines[0]).rstrip()):
            return text.replace(":", "|").split("|")[:-1]
        return super().split([text])

    def fields(self, line: str) -> Iterable[re.Match[str]]:
        return super().fields(line.replace("iteration ", "iteration:", 1))

    def columns(self, label: str, texts: Sequence[str]) -> Batch:
        name = cells.field_name(label)
        if name == "iteration":
            parts = "/".join(texts).split("/")
            if len(parts) == 2 * len(texts):
                return {"step": cells.column(parts[::2]), "steps": cells.column(parts[1::2])}
        if name == "approx_flops_per_gpu":
            self.sheet.format = "gpt-neox"
            rates = map(cells.prefixed_number, texts)
            return {"tflops_per_gpu": cells.packed([r and cells.scaled(r, 1e-12) for r in rates])}
        if name in _DEEPSPEED_FIELDS and self.sheet.format == "megatron-lm":
            self.sheet.format = "megatron-deepspeed"
        if name not in self.renamed and "gpu" in name and (rate := _RATE_PER_GPU.search(name)):
            ours = ("tflops_per_gpu",) if rate[0].startswith("tflop") else TOKENS_PER_GPU
            return dict.fromkeys((name, *ours), cells.column(texts, True))
        return super().columns(label, texts)
