"""A user's pattern, made to see the values that it would pass over."""

from __future__ import annotations

import contextlib
import functools
import re

from muster.results import units

_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\((?:\?P<\w+>|\?)?|\)", re.DOTALL)
_NOT_FINITE = r"[-+]?(?i:nan|inf(?:inity)?)\b"
_PADDING = rf"(?:(?<=[=: ])[ \t]{{1,30}}(?=[-+]?\.?\d|{_NOT_FINITE}))??"
_MINUS = r"(?:(?<=[=: ])-)??"
_OTHER_VALUES = (
    r"(?:(?<==)|(?<=: ))(?:None|null|N/A)\b|"
    rf"(?<!\w){_NOT_FINITE}|(?<=[=: ])(?:tensor|np\.float\d+)\([^()\n]{{1,200}}\)"
)
_FOLLOWING = re.compile(rf"([eE][-+]?\d+)?(?:( ?)({units.UNIT})(?![\w=:]))?(?:[a-z]+\d+[a-z]+)?")


@functools.lru_cache(maxsize=256)
def compiled(pattern: str) -> re.Pattern[str]:
    r"""`loss=([\d.]+)` does not match `loss=nan`, `loss=-1.5` or `loss=  7.5`, so an earlier match
    would count as the last. The value's group is widened to take these too."""
    plain = re.compile(pattern, re.MULTILINE)
    opened: list[tuple[re.Match[str], int]] = []
    groups = 0
    for token in _TOKEN.finditer(pattern):
        if token[0].startswith("("):
            groups += token[0] != "(?"
            opened.append((token, 0 if token[0] == "(?" else groups))
        elif token[0] == ")" and opened:
            start, number = opened.pop()
            if number == _value_group(plain) and not plain.flags & re.VERBOSE:
                body = pattern[start.end() : token.start()]
                group = f"(?:{_PADDING}{start[0]}{_MINUS}(?:{body})|{_OTHER_VALUES}))"
                with contextlib.suppress(re.error):  # a look-behind must keep its width
                    wider = pattern[: start.start()] + group + pattern[token.end() :]
                    return re.compile(wider, re.MULTILINE)
    return plain


def captured(match: re.Match[str]) -> str | None:
    """The value's text, with an exponent or a unit that the group has left outside."""
    group = _value_group(match.re)
    if match[group] is None:
        return None
    text = match[group].strip()
    after = _FOLLOWING.match(match.string, match.end(group))
    if not after or not text[-1:].isdigit():
        return text
    exponent, space, unit = after.groups("")
    # After a space it may be the next word of a sentence.
    if space and unit not in ("k", "M") and (unit in ("m", "b") or not units.measure(unit)):
        return text + exponent
    return text + after[0]


def label(pattern: str) -> str:
    """The word before the value's group: `loss` for `loss=(\\S+)`."""
    words = re.sub(r"\\.", " ", re.split(r"(?<!\\)\((?:\?P<value>|(?!\?))", pattern)[0])
    return "".join(re.findall(r"[A-Za-z]\w*", words)[-1:])


def _value_group(pattern: re.Pattern[str]) -> int:
    return pattern.groupindex.get("value", 1)
