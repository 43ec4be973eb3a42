"""The log of Muster's own trainer: `step=3 loss=2.5 step_time_ms=41.2 ...` for each step."""

from __future__ import annotations

import re
from collections.abc import Iterator

from muster.results.csvfile import to_number

Record = dict[str, float | str]

_LINE = re.compile(r"step=\d{1,18}(?: +[A-Za-z_]\w*=\S+)+")


def records(text: str) -> Iterator[Record]:
    for match in _LINE.finditer(text):
        before = text[match.start() - 1 : match.start()]
        if before.isalnum() or before in ("_", "-"):
            continue  # `--max-step=5` or `warmup_step=5`
        fields = (word.partition("=") for word in match[0].split())
        yield {
            name: value if (number := to_number(value.rstrip(",;"))) is None else number
            for name, _, value in fields
        }
