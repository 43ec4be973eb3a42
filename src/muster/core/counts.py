"""Whole numbers as people type them. Each function raises ValueError."""

from __future__ import annotations

import re


def parse_count(text: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,8}", text):
        raise ValueError(f'"{text}" is not a whole number from 1 to 999999999.')
    return int(text)


def parse_length(text: str) -> int:
    """K and M are powers of two, as in `128K tokens of context`."""
    if not (match := re.fullmatch(r"([1-9][0-9]{0,8})([km]?)", text.lower())):
        raise ValueError(f'"{text}" is not a length. Write 4096, 128K or 1M.')
    return int(match[1]) << {"": 0, "k": 10, "m": 20}[match[2]]
