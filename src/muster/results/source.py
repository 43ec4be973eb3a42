"""Reading a log of any size and content in bounded memory."""

from __future__ import annotations

import codecs
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any

from muster.core.text import strip_escapes

_BLOCK = 1 << 18  # small enough to stay in the processor's cache while every format looks at it
_LONGEST_LINE = 1 << 20
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_OFTEN = 400  # times in a block, from which a colour repays a pass of its own
# Open MPI tags each write, and so also the middle of a line that is printed in pieces.
_MPI_TAG = re.compile(r"\[[^\[\]\s]{1,80},\d{1,9}\](?:\[[\w.:-]{1,80}\])?<std(?:out|err)>:")


class Source:
    """A file or a pipe, compressed with gzip or not."""

    def __init__(self, file: IO[bytes]) -> None:
        self.broken = False  # the compressed data stops early, or is damaged
        self.head = file.read(_BLOCK)
        self._rest = iter(lambda: file.read(_BLOCK), b"")
        if self.head.startswith(b"\x1f\x8b"):
            self._rest = self._unzipped(self.chunks())
            self.head = next(self._rest, b"")

    def chunks(self) -> Iterator[bytes]:
        return itertools.chain([self.head], self._rest)

    def blocks(self) -> Iterator[str]:
        """The text in pieces of whole lines. Only the very last may lack its `\\n`."""
        wide = self.head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        decoder = codecs.getincrementaldecoder("utf-16" if wide else "utf-8")("replace")
        rest = ""
        for chunk in self.chunks():
            text = rest + decoder.decode(chunk)
            # A last `\r` waits, as its `\n` may come next.
            end = text.rfind("\n") + 1
            end = max(end, text.rfind("\r", end, -1) + 1)
            if len(text) - end > _LONGEST_LINE:  # what is near its true end stays together
                text, end = f"{text[:-4096]}\n{text[-4096:]}", len(text) - 4095
            rest = text[end:]
            if end:
                yield clean(text[:end])
        if rest:
            yield clean(rest)

    def _unzipped(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        pending = bytearray()
        try:
            with gzip.GzipFile(fileobj=stream(chunks)) as file:
                while piece := file.read1(_BLOCK):  # `read` would lose what precedes an error
                    pending += piece
                    if len(pending) >= _BLOCK:
                        yield bytes(pending)
                        pending.clear()
        except (EOFError, zlib.error, gzip.BadGzipFile):
            self.broken = True
        yield bytes(pending)


def clean(text: str) -> str:
    """Without colours and MPI's tags, and with `\\n` for every line end."""
    if "\x1b" in text:
        text = _without_escapes(text)
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if "<" in text and "]<std" in text:
        text = _MPI_TAG.sub("", text)
    return text.removeprefix("\ufeff")


def _without_escapes(text: str) -> str:
    """A few colours recur on every line, and plain text is quicker to find than a pattern."""
    while colour := _COLOUR.search(text):
        parts = text.split(colour[0])
        text = "".join(parts)
        if len(parts) < _OFTEN:
            break
    return strip_escapes(text)


def stream(chunks: Iterator[bytes]) -> IO[bytes]:
    return io.BufferedReader(_Joined(chunks))


class _Joined(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._left = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._left = self._left or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._left))
        buffer[:size], self._left = self._left[:size], self._left[size:]
        return size
