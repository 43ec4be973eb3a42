"""Putting a value into shell text so that it arrives unchanged."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from enum import Enum

from muster.core.nodes import is_at_home


class Quoting(Enum):
    """What surrounds the place where a value goes."""

    BARE = "bare"
    TIGHT = "tight"  # bare, but next to something that would absorb it: `$A{{ x }}`, `{{ x }}>f`
    SINGLE = "single"
    DOUBLE = "double"
    ANSI = "ansi"  # $'...'
    UNSAFE = "unsafe"  # here-documents, backticks, ${...} and arithmetic: no quoting is sure
    NONE = "none"  # not shell text, or `| raw`


_PLAIN = re.compile(r"[\w@%+:./-]+")
_HARMLESS = re.compile(r"[\w@%+:./,=-]*")
_BETWEEN_WORDS = {Quoting.SINGLE: "' '", Quoting.DOUBLE: '" "', Quoting.ANSI: "' $'"}
# A slot stands for a path that is known only on the node. No real value can hold a NUL.
_SLOT = re.compile(r"\0(run_dir|hostfile):([a-z]+)\0")


def slot(name: str, quoting: Quoting = Quoting.NONE) -> str:
    return f"\0{name}:{quoting.value}\0"


def slots_are_whole(text: str) -> bool:
    """False when an expression has cut or changed a slot."""
    return "\0" not in _SLOT.sub("", text)


def fill_slots(text: str, paths: Mapping[str, str]) -> str:
    return _SLOT.sub(lambda match: quote(paths[match[1]], Quoting(match[2])), text)


def show_slots(text: str) -> str:
    """`text` for people, with each slot as the placeholder that made it."""
    return _SLOT.sub(r"{{ \1 }}", text)


def quote_words(words: Sequence[str], quoting: Quoting) -> str:
    """Shell text that gives one argument for each of `words`."""
    return _BETWEEN_WORDS.get(quoting, " ").join(quote(word, quoting) for word in words)


def quote(value: str, quoting: Quoting = Quoting.BARE) -> str:
    """Shell text for `value` in that place. Raises ValueError where there is none."""
    if "\0" in value:
        pieces = _SLOT.split(value)
        texts = [quote(text, quoting) if text else "" for text in pieces[::3]]
        slots = [slot(name, quoting) for name in pieces[1::3]]
        return "".join(text + path for text, path in zip(texts, [*slots, ""], strict=True))
    if quoting is Quoting.NONE or (quoting is Quoting.BARE and _PLAIN.fullmatch(value)):
        return value
    if quoting is Quoting.UNSAFE:
        if not _HARMLESS.fullmatch(value):
            raise ValueError(
                f"the value {value!r} has shell characters, and cannot be kept whole in a "
                "here-document, backticks, ${...} or arithmetic. Pass it through `env`, "
                "or add `| raw` to insert it as it is."
            )
        return value
    if quoting is Quoting.DOUBLE:
        return re.sub(r'([\\"$`])', r"\\\1", value)
    if quoting is Quoting.ANSI:
        return re.sub(r"([\\'])", r"\\\1", value)
    inside = value.replace("'", "'\\''")
    return inside if quoting is Quoting.SINGLE else f"'{inside}'"


def quote_path(path: str) -> str:
    """Shell text for a path on a node, where a leading `~` is the node's home."""
    if is_at_home(path):
        return '"$HOME"' + (quote(path[1:]) if path[1:] else "")
    return quote(path)
