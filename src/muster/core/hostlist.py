"""Host ranges such as `gpu[01-08],rack[1-2]n[1,3]`, expanded in the order written."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Hashable, Iterable
from typing import TypeVar

T = TypeVar("T", bound=Hashable)

MAX_HOSTS = 100_000

_ITEM = re.compile(r"(?:\[[^\[\]]*\]|[^,\s\[\]])+")
_BRACKETS = re.compile(r"\[([^\[\]:]*)\]")  # with a colon inside, it is an IPv6 address
_LAST_NUMBER = re.compile(r"(.*?)([0-9]{1,18})([^0-9]*)")
_SPAN = re.compile(r"([0-9]{1,18})(?:\s*-\s*([0-9]{1,18})(?:/([1-9][0-9]{0,8}))?)?")


def expand(text: str, limit: int = MAX_HOSTS) -> list[str]:
    """The names in a list of ranges. Raises ValueError, at once, for more than `limit`."""
    if re.search(r"[\[\]]", _ITEM.sub("", text)):
        raise ValueError(f'the brackets in "{text}" do not match. Write a range as gpu[01-08].')
    names: list[str] = []
    for item in _ITEM.findall(text):
        pieces = _BRACKETS.split(item)
        brackets = [[_span(span, item) for span in body.split(",")] for body in pieces[1::2]]
        size = math.prod(sum(len(numbers) for numbers, _ in spans) for spans in brackets)
        if len(names) + size > limit:
            raise ValueError(f'"{item}" makes more than {MAX_HOSTS:,} hosts. Narrow the range.')
        columns = [
            [str(number).zfill(width) for numbers, width in spans for number in numbers]
            for spans in brackets
        ]
        for numbers in itertools.product(*columns):
            pieces[1::2] = numbers
            names.append("".join(pieces))
    return names


def fold(names: Iterable[str]) -> str:
    """`n1`, `n2`, `n3` as `n[1-3]`. `expand` gives the names back in the same order."""
    groups: list[tuple[str, str, list[list[str]]]] = []  # before, after, and the spans' two ends
    for name in names:
        match = None if ":" in name else _LAST_NUMBER.fullmatch(name)
        before, digits, after = match.groups() if match else (name, "", "")
        if not (digits and groups and groups[-1][2] and groups[-1][:2] == (before, after)):
            groups.append((before, after, [[digits, digits]] if digits else []))
        elif digits == str(int((span := groups[-1][2][-1])[1]) + 1).zfill(len(span[0])):
            span[1] = digits
        else:
            groups[-1][2].append([digits, digits])
    texts = []
    for before, after, spans in groups:
        body = ",".join(first if first == last else f"{first}-{last}" for first, last in spans)
        texts.append(before + (body if body.isdigit() or not body else f"[{body}]") + after)
    return ",".join(texts)


def _span(text: str, item: str) -> tuple[range, int]:
    match = _SPAN.fullmatch(text.strip())
    if not match:
        raise ValueError(f'"{text}" in "{item}" is not a number or a range such as 01-08.')
    first, last, step = match[1], match[2] or match[1], match[3] or "1"
    if int(last) < int(first):
        raise ValueError(f'the range {text} in "{item}" runs backwards. Write {last}-{first}.')
    return range(int(first), int(last) + 1, int(step)), len(first)


def by_value(pairs: Iterable[tuple[str, T]]) -> dict[T, list[str]]:
    """The names that have each value, both in the order of `pairs`."""
    groups: dict[T, list[str]] = {}
    for name, value in pairs:
        groups.setdefault(value, []).append(name)
    return groups
