"""Lengths of time, read and written."""

from __future__ import annotations

import re

_UNITS = {
    name: seconds
    for seconds, names in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
    }.items()
    for name in names.split()
}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")
_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)")


def parse_duration(text: str) -> float:
    """Seconds in `90`, `90s`, `1h30m`, `12:00:00` or `2-00:00:00`. Raises ValueError."""
    word = text.strip().lower()
    if re.fullmatch(_NUMBER, word):
        seconds = float(word)
    elif clock := _CLOCK.fullmatch(word):
        days, hours, minutes, rest = (int(part or 0) for part in clock.groups())
        seconds = ((days * 24 + hours) * 60 + minutes) * 60 + rest
    else:
        parts = _PART.findall(word)
        if not parts or _PART.sub("", word) or any(unit not in _UNITS for _, unit in parts):
            raise ValueError(f'"{text}" is not a length of time. Write 90s, 10m, 2h or 12:00:00.')
        seconds = sum(float(number) * _UNITS[unit] for number, unit in parts)
    if seconds <= 0:
        raise ValueError(f'"{text}" is no time at all. Give more than 0, or leave it out.')
    return seconds


def format_duration(seconds: float) -> str:
    if seconds < 60:
        return f"{round(seconds, 1):g}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02d}m" if hours else f"{minutes}m{rest:02d}s"
