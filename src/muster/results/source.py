"""Reading a log of any size and content in bounded memory."""

from __future__ import annotations

import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any

from muster.core.text import strip_escapes

_BLOCK = 1 << 18
_LONGEST_LINE = 1 << 20
_KEPT_TOGETHER = 4096  # of a longer line, since a figure may be at its true end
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
        # By its byte-order mark alone, since a log may begin with zeros.
        encoding = json.detect_encoding(self.head[:3].replace(b"\0", b" "))
        file = io.TextIOWrapper(stream(self.chunks()), encoding, "replace")
        rest = ""
        while text := rest + file.read(_BLOCK):
            end, rest = file.readline(_LONGEST_LINE), ""
            if len(end) == _LONGEST_LINE and not end.endswith("\n"):
                end, rest = end[:-_KEPT_TOGETHER] + "\n", end[-_KEPT_TOGETHER:]
            yield clean(text + end)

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
    text = strip_escapes(text).replace("\r\n", "\n").replace("\r", "\n")
    return _MPI_TAG.sub("", text) if "]<std" in text else text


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
