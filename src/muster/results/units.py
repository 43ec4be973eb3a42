"""A printed value as a number in the unit that its metric's name promises."""

from __future__ import annotations

import functools
import math
import re

from muster.results import cells, names
from muster.results.cells import NUMBER, Value

_SECONDS = {
    **dict.fromkeys(("ns", "nsec", "nanosecond"), 1e-9),
    **dict.fromkeys(("us", "µs", "μs", "usec", "microsecond"), 1e-6),
    **dict.fromkeys(("ms", "msec", "millisecond"), 1e-3),
    **dict.fromkeys(("s", "sec", "second"), 1.0),
    **dict.fromkeys(("m", "min", "minute"), 60.0),
    **dict.fromkeys(("h", "hr", "hour"), 3600.0),
}
_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4, "p": 5}
_MULTIPLIERS = {"k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "B": 1e9, "T": 1e12}
_SIZE = re.compile(r"(?:([kmgtp])(i?))?(b|bytes?|bits?)(/s|/sec|ps)?", re.IGNORECASE)
_FLOPS = re.compile(r"([kmgtp]?)flop(?:s|s?/s)?(?:/gpu)?", re.IGNORECASE)
_RATE = re.compile(r"(?:([kKMG])(?=/|(?i:tok|sample|img|it)))?(?i:[a-z]*/s(?:ec)?(?:/gpu)?)")
_EACH_STEP = re.compile(r"/(?:it|iter|step|batch)$")

UNIT = r"(?:[^\W\d_]|[%/](?!\d)){1,20}"
# As Python shows the scalars of torch, NumPy and JAX. A pattern may capture only the start of one.
_WRAPPED = re.compile(
    rf"[\w.]{{0,20}}(?:tensor|array|float\d*|int\d*)\(\[* *({NUMBER}) *\]*"
    r"(?:\)|,(?! *(?:[-\d.]|nan|inf))|$)",
    re.IGNORECASE,
)
_QUANTITY = re.compile(rf"[\"']?({NUMBER}) ?({UNIT})?", re.IGNORECASE)
# What may follow without changing the number's meaning. `1,5`, `1:30` and `1m30s` are not 1.
_HARMLESS = re.compile(r"$|[,.:+](?!\d)|[\s;|\"'()\]}<±/]")
_NOT_FINITE = re.compile(r"(?<![\w-])-?(?:nan|inf)\b", re.IGNORECASE)
_IN_NAME = re.compile(
    r"(?:^|_)(?:(?P<flow>[kmgt]i?b|bytes)_(?:per_)?s(?:ec)?"
    r"|(?P<rate>per_s(?:ec|econd)?|(?:[a-z]+s|tok|img|it)_s(?:ec)?|tps)"
    r"|(?P<other>[nmu]s|s|secs?|seconds|minutes|hours|[kmgt]i?b|bytes|[gtp]flops))"
    r"(?:_per_(?:gpu|step|iter))?$"
)


def quantity(text: str) -> tuple[float, str] | None:
    """The number and the unit in `12ms`, `0.5,` or `tensor(1.5, device='cuda:0')`."""
    text = text.strip()
    if match := _WRAPPED.match(text):
        return float(match[1].replace(",", "")), ""
    if (match := _QUANTITY.match(text)) and _HARMLESS.match(text, match.end()):
        return float(match[1].replace(",", "")), match[2] or ""
    if text.endswith((")", "]", ",")) and (match := _NOT_FINITE.search(text)):  # one of a list
        return float(match[0]), ""
    return None


@functools.lru_cache(maxsize=4096)
def of_name(name: str) -> str | None:
    """The unit that ends a name: `ms` for `step_time_ms`."""
    if not (match := _IN_NAME.search(cells.field_name(name))):
        return None
    return "/s" if match["rate"] else f"{match['flow']}/s" if match["flow"] else match["other"]


@functools.lru_cache(maxsize=4096)
def measure(unit: str) -> tuple[str, float] | None:
    """What a unit measures, and its size in seconds, bytes or operations."""
    time = _EACH_STEP.sub("", unit)
    if seconds := _SECONDS.get(time) or (len(time) > 2 and _SECONDS.get(time.removesuffix("s"))):
        return "time", seconds
    if match := _SIZE.fullmatch(unit):
        prefix, binary, word, flow = match.groups("")
        bits = word.lower().startswith("bit") or (word == "b" and flow and prefix.isupper())
        size = (1024 if binary else 1000) ** _POWERS[prefix.lower()]
        return "bandwidth" if flow else "size", size / 8 if bits else size
    if match := _FLOPS.fullmatch(unit):
        return "flops", 1000 ** _POWERS[match[1].lower()]
    if match := _RATE.fullmatch(unit):
        return "rate", _MULTIPLIERS.get(match[1], 1.0)
    return None


def convert(value: float, unit: str, wanted: str) -> float | None:
    """None if the two units do not measure the same thing."""
    if unit == wanted or not math.isfinite(value):
        return value
    have, want = measure(unit), measure(wanted)
    if have and want and have[0] == want[0]:
        return cells.scaled(value, have[1] / want[1])
    return None


def for_name(value: float, unit: str, name: str) -> tuple[float, str] | None:
    """The value in the name's unit. If the name has none, the unit that is left comes with it."""
    wanted = of_name(name)
    if not unit or name.lower().endswith("_" + unit.lower()):
        return value, ""
    may_be_bytes = unit == "B" and not wanted and not names.is_count(name)
    if unit in _MULTIPLIERS and wanted in (None, "/s") and not may_be_bytes:
        return cells.scaled(value, _MULTIPLIERS[unit]), ""
    if wanted is None:
        return value, unit
    if unit.lower() + "b" == wanted.replace("i", ""):  # `memory_gib=1.5G`
        return value, ""
    converted = convert(value, unit, wanted)
    return None if converted is None else (converted, "")


@functools.lru_cache(maxsize=4096)
def is_numeric(name: str) -> bool:
    """Whether text in this field must be a fault, and not a setting such as `mode=fast`."""
    if name in names.COMMON:
        return name != "collective"
    return name.lower().endswith("loss") or of_name(name) is not None


def read(text: str, name: str) -> Value | None:
    """A field of a log. What cannot be read stays text, so that no earlier value stands in."""
    try:
        return float(text)
    except ValueError:
        return _read_text(text.strip().rstrip(",;"), name)


@functools.lru_cache(maxsize=4096)  # a log repeats such texts as `68.5GiB(86%)` in every step
def _read_text(text: str, name: str) -> Value | None:
    value = cells.cell(text)
    if value is None:  # `N/A` is a gap among rates, but it can be a last value
        return (text or "(empty)") if names.reduction(name) == "last" else None
    if isinstance(value, float) or not (found := quantity(text)):
        return value
    if _WRAPPED.match(text) or not math.isfinite(found[0]):
        return found[0]
    measured = is_numeric(name) or names.is_count(name) or names.reduction(name) != "last"
    fitted = for_name(*found, name) if measured else None
    return fitted[0] if fitted and fitted[1] in ("", "%") else text
