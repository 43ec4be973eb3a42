"""The values in a log, from text to numbers and back."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import operator
import re
import struct
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

Value = float | str
Record = dict[str, Value]
Column = Sequence[Value | None]  # an array, where every cell is a number
Batch = dict[str, Column]  # columns of one length

_NUMBER = re.compile(
    r"[-+]?(?:[1-9]\d{0,2}(?:,\d{3}){1,9}(?!\d)(?:\.\d*)?|(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?"
    r"|nan\b|inf(?:inity)?\b)",
    re.IGNORECASE | re.ASCII,
)
_ABSENT = ("", "n/a", "none", "null")
_SCALES = {"k": 1e3, "m": 1e6, "g": 1e9, "b": 1e9, "t": 1e12, "p": 1e15, "e": 1e18}
_EXACT = 1e15  # below it, a whole float prints without an exponent
_SAMPLE = 512
_REMEMBERED = 50_000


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


def column(texts: Sequence[str], numbers_only: bool = False, factor: float = 1) -> Column:
    """With `numbers_only`, what is stuck to a number is dropped, and so is other text."""
    read = leading_number if numbers_only else cell
    cells: Column
    if len(texts) > 1 and constant(texts):
        return repeated(column(texts[:1], numbers_only, factor)[0], len(texts))
    try:
        cells = array("d", struct.pack(f"{len(texts)}d", *_floats(texts)))  # the quickest way
    except (ValueError, struct.error):
        cells = list(map(read, texts))
    if factor != 1:
        cells = [scaled(c, factor) if isinstance(c, float) else c for c in cells]
    return packed(cells)


class _Converted(dict[str, float]):
    def __missing__(self, text: str) -> float:
        if len(self) >= _REMEMBERED:
            self.clear()
        value = self[text] = float(text)
        return value


_CONVERTED = _Converted()


def _floats(texts: Sequence[str]) -> Iterable[float]:
    """The same as `float` for each text. That call is most of a long log's time."""
    if len(texts) <= _SAMPLE:
        return map(float, texts)
    if recurring(texts):  # as figures of few digits are; to look one up is four times quicker
        return map(_CONVERTED.__getitem__, texts)
    if texts[0].strip().isdigit():
        joined = ",".join(texts)
        with contextlib.suppress(ValueError):  # JSON's reader takes half the time over counts
            if not joined.encode().translate(None, b"0123456789 ,"):
                counts: list[int] = json.loads(f"[{joined}]")
                if len(counts) == len(texts):
                    return counts
    return map(float, texts)


def recurring(values: Sequence[object]) -> bool:
    """Whether they seem to be drawn from some thousands of different values, or fewer."""
    return len(set(values[:_SAMPLE])) < 0.99 * _SAMPLE


def constant(values: Sequence[object]) -> bool:
    return values[0] == values[-1] and values.count(values[0]) == len(values)


def rising(values: array[float]) -> bool:
    each = values.tolist()
    return all(map(operator.lt, each, each[1:]))


def repeated(value: Value | None, times: int) -> Column:
    return array("d", [value]) * times if isinstance(value, float) else [value] * times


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
    """`Avg Latency(us)` as `avg_latency_us`."""
    return re.sub(r"[\W_]+", "_", label.lower()).strip("_")
