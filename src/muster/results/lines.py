"""Reading a log of any size and content in bounded memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import IO

from muster.core.text import strip_escapes

_BLOCK = 1 << 20


def blocks(file: IO[bytes]) -> Iterator[str]:
    """The text in pieces of whole lines, each ended by `\\n`. An endless line is cut up."""
    rest = b""
    while data := file.read(_BLOCK):
        data = rest + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if len(data) - end > _BLOCK:
            end = len(data) - 4096  # what is near the true end of the line stays together
        rest = data[end:]
        if end:
            yield _text(data[:end])
    if rest:
        yield _text(rest)


def _text(data: bytes) -> str:
    text = strip_escapes(data.decode("utf-8", "replace"))
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text if text.endswith("\n") else text + "\n"
