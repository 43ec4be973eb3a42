"""The values in a log, from text to numbers and back."""

from __future__ import annotations

import functools
import math
import re
from array import array
from collections.abc import Sequence
from typing import Any

Value = float | str
Record = dict[str, Value]
Column = Sequence[Value | None]  # an array, where every cell is a number
Batch = dict[str, Column]  # columns of one length

NUMBER = (
    r"[-+]?(?:[1-9]\d{0,2}(?:,\d{3}){1,9}(?!\d)(?:\.\d*)?|(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?"
    r"|nan\b|inf(?:inity)?\b)"
)
_NUMBER = re.compile(NUMBER, re.IGNORECASE | re.ASCII)
_ABSENT = ("", "n/a", "none", "null")
_SCALES = {"k": 1e3, "m": 1e6, "g": 1e9, "b": 1e9, "t": 1e12, "p": 1e15, "e": 1e18}
_EXACT = 1e15  # below it, a whole float prints without an exponent


def leading_number(text: str) -> float | None:
    """The number in `12ms`, `6,785` or `68.5GiB(86%)`."""
    match = _NUMBER.match(text.strip())
    return float(match[0].replace(",", "")) if match else None


def prefixed_number(text: str) -> float | None:
    """The number in `19.8TFLOPS` or `336.23 M`, with its metric prefix multiplied out."""
    text = text.strip()
    if not (match := _NUMBER.match(text)):
        return None
    unit = text[match.end() :].lstrip().lower()
    scale = 1.0 if unit.startswith("mac") else _SCALES.get(unit[:1], 1.0)
    return scaled(float(match[0].replace(",", "")), scale)


def cell(text: str) -> Value | None:
    """A number where the whole text is one, and nothing for `N/A`."""
    text = text.strip()
    if _NUMBER.fullmatch(text.removesuffix("%")):
        return float(text.removesuffix("%").replace(",", ""))
    return None if text.lower() in _ABSENT else text


def scaled(value: float, factor: float) -> float:
    """The product as a person would write it: 106.44 s are 106440 ms, not 106440.00000000001."""
    return value if factor == 1 else float(f"{value * factor:.15g}")


def plain(value: Value | None) -> Value | int | None:
    """For JSON: `3`, not `3.0`, and NaN as text."""
    if not isinstance(value, float):
        return value
    if value.is_integer() and abs(value) < _EXACT:
        return int(value)
    return value if math.isfinite(value) else str(value)


def format_cell(value: Any) -> str:
    """A figure rounded for the eye."""
    if isinstance(value, float):
        return f"{value:.0f}" if 1e4 <= abs(value) < _EXACT else f"{value:.5g}"
    return "" if value is None else str(value)


def constant(values: Sequence[object]) -> bool:
    return values[0] == values[-1] and values.count(values[0]) == len(values)


def packed(cells: Column) -> Column:
    try:
        return cells if isinstance(cells, array) else array("d", cells)  # type: ignore[type-var]
    except TypeError:
        return cells


def numbers(cells: Column) -> array[float]:
    if isinstance(cells, array):
        return cells
    return array("d", [value for value in cells if isinstance(value, float)])


def length(batch: Batch) -> int:
    return len(next(iter(batch.values()), ()))


def rows(batch: Batch) -> list[Record]:
    return [
        {name: value for name, value in zip(batch, row, strict=True) if value is not None}
        for row in zip(*batch.values(), strict=True)
    ]


@functools.lru_cache(maxsize=4096)
def field_name(label: str) -> str:
    """`Avg Latency(us)` as `avg_latency_us`. An unreadable `µs` does not become `s`."""
    return re.sub(r"(?:[^\w\ufffd]|_)+", "_", label.lower()).strip("_")
