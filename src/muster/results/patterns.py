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
_REST_OF_NUMBER = r"(?:(?<=\d)(?:,\d{3})*(?:\.\d+)?(?:[eE][-+]?\d+)?)??"
# After `score=` or `score:\s*` comes the value, whatever it is. After `took ` may come a sentence.
_ENDS_IN_LABEL = re.compile(r"(?<!\\)\w[\"']?(?:(?: |\\s)[*+?]?)?\\?[=:](?:(?: |\\s)[*+?]?)?$")
_ANY_WORD = r"|[ \t]{0,30}[^\s,;]{0,200}(?![^\s,;])"
_MORE_DIGITS = re.compile(r"(?<=\d)(?:[.,:]\d+)+")
_FOLLOWING = re.compile(rf"([eE][-+]?\d+)?(?:( ?)({units.UNIT})(?![\w=:]))?(?:[a-z]+\d+[a-z]+)?")


@functools.lru_cache(maxsize=256)
def compiled(pattern: str) -> re.Pattern[str]:
    r"""`loss=([\d.]+)` does not match `loss=nan`, `loss=-1.5`, `loss=  7.5` or `loss=oops`, so an
    earlier match would count as the last. The value's group is widened to take these too."""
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
                before, after = pattern[: start.start()], pattern[token.end() :]
                own = f"{_MINUS}(?:{pattern[start.end() : token.start()]}){_REST_OF_NUMBER}"
                others = _OTHER_VALUES + _ANY_WORD * bool(_ENDS_IN_LABEL.search(before))
                with contextlib.suppress(re.error):  # a look-behind must keep its width
                    wider = f"{before}(?:{_PADDING}{start[0]}{own}|{others})){after}"
                    return re.compile(wider, re.MULTILINE)
    return plain


def captured(match: re.Match[str]) -> str | None:
    """The value's text, with any digits, exponent or unit that the group has left outside."""
    group = _value_group(match.re)
    if match[group] is None:
        return None
    log, (start, end) = match.string, match.span(group)
    # Among bare numbers, as in a CSV file, a comma starts the next one.
    if end == match.end() and log[start - 1 : start] in ("=", ":", " "):
        end = more.end() if (more := _MORE_DIGITS.match(log, end)) else end
    text, after = log[start:end].strip(), _FOLLOWING.match(log, end)
    if not after or not text[-1:].isdigit():
        return text
    exponent, space, unit = after.groups("")
    # After a space it may be the next word of a sentence.
    if space and unit not in ("k", "M") and (unit in ("m", "b") or not units.measure(unit)):
        return text + exponent
    return text + after[0]


def is_setting(pattern: str, match: re.Match[str]) -> bool:
    """Whether it is a word that only the wider pattern takes, as in `loss: cross_entropy`."""
    own = re.compile(pattern, re.MULTILINE).match(match.string, match.start())
    return not own and not units.quantity(captured(match) or "")


def label(pattern: str) -> str:
    """The word before the value's group: `loss` for `loss=(\\S+)`."""
    words = re.sub(r"\\.", " ", re.split(r"(?<!\\)\((?:\?P<value>|(?!\?))", pattern)[0])
    return "".join(re.findall(r"[A-Za-z]\w*", words)[-1:])


def _value_group(pattern: re.Pattern[str]) -> int:
    return pattern.groupindex.get("value", 1)
