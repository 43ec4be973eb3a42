"""Most step lines differ from the one before only in some numbers. One pattern reads them all."""

from __future__ import annotations

import re
from collections.abc import Sequence

from muster.results.formats.base import holds

_NUMBER = re.compile(r"( *)([-+]?[0-9][0-9.,]*(?:[eE][-+]?[0-9]+)?)")


class Shape:
    """A line, with a gap for each value that varies."""

    def __init__(self, line: str, opening: str, gaps: Sequence[tuple[int, int]]) -> None:
        """`opening` is what every step line starts with. A gap is a value's start and end."""
        self._opening = opening
        starts, ends = [0, *(end for _, end in gaps)], [*(start for start, _ in gaps), len(line)]
        self._fixed = [line[start:end] for start, end in zip(starts, ends, strict=True)]
        first = re.escape(opening)
        pattern = rf"{first}(?<![\w-]{first}){re.escape(self._fixed[0].removeprefix(opening))}"
        for (start, end), fixed in zip(gaps, self._fixed[1:], strict=True):
            pattern += f"({_any_numbers(line[start:end])}){re.escape(fixed)}"
        self._pattern = re.compile(pattern + "\n")

    def read(self, text: str, refused: Sequence[str]) -> list[list[str]] | None:
        """The values in each gap. None if `text` may have a step line of another shape, or has one
        of the `refused` words."""
        width = len(self._fixed)
        parts = self._pattern.split(text)
        rest = "\n".join(parts[::width])
        if self._opening in rest or len(parts) == 1:
            return None
        columns = [parts[at::width] for at in range(1, width)]
        rest += self.line(columns, 0)
        return None if holds(rest, refused) else columns

    def line(self, columns: Sequence[Sequence[str]], row: int) -> str:
        """One of the lines that `read` took apart."""
        values = (column[row] for column in columns)
        return "".join(map(str.__add__, self._fixed, [*values, ""]))


def _any_numbers(value: str) -> str:
    """A pattern for `value` with other numbers in it. A count stays one, as a step must."""
    *parts, last = _NUMBER.split(value)
    pattern = ""
    for text, padding, number in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        pattern += re.escape(text) + (" +" if padding else "")
        pattern += "[0-9]{1,18}" if number.isdigit() else "[-+.,0-9eE]+"
    return pattern + re.escape(last)
