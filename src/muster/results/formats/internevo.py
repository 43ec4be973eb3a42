"""InternEvo and InternLM: `tflops=189.3 step=5 loss=9.82 tgs (tokens/gpu/second)=4262.67`."""

from __future__ import annotations

import re

from muster.results.formats.steplines import TOKENS_PER_GPU, StepLines

_GROUPS = re.compile(r"grad_norm=[{\[]([^{}\[\]\n]{0,2000})[}\]]")
_GROUP = re.compile(r"(?:'(\w+)': *)?([^\s,':]+)")


class InternEvo(StepLines):
    names = ("internevo",)
    markers = ("(tokens/gpu/second)=",)
    step_line = re.compile(r"tflops=[^\s,]{1,40}[, ]step=\d.*")
    field = re.compile(r"(?<![^\s,])([^\s,=]+)=([^\s,]*)")  # older versions part them by commas
    renamed = {
        **{name: (name,) for name in ("step", "loss")},
        "tflops": ("tflops_per_gpu",),
        "tgs": TOKENS_PER_GPU,
        "lr": ("learning_rate",),
    }

    def pairs(self, line: str) -> list[tuple[str, str]]:
        return super().pairs(_GROUPS.sub(_norms, line.replace(" (tokens/gpu/second)", "")))


def _norms(match: re.Match[str]) -> str:
    """There is a norm for each group of parameters. The first group holds nearly all of them."""
    groups = enumerate(_GROUP.findall(match[1]))
    return " ".join(f"grad_norm/{n or at}={v}" if at else f"grad_norm={v}" for at, (n, v) in groups)
