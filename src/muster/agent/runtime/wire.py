"""Messages over a pipe, between Muster's processes. Both ends use this module.

A message is a JSON header and a payload of bytes. It travels in marked chunks, each small enough
for one atomic write to a pipe, so whatever else writes there (a login script, or something that
it left running) can only fall between chunks, where it is skipped. A call is one chunk, however
large, since nothing else writes to an agent's input.
"""

import json
import os
import struct
from collections import deque
from typing import Any, Dict, Iterator, List, Optional, Tuple

Header = Dict[str, Any]
Message = Tuple[Header, bytes]

MARK = b"\x00\xf5mstr"
CONFIRM_AFTER = 1 << 20  # bytes; the sender keeps what is not confirmed
_SIZE = struct.Struct(">I")
_SIZES = struct.Struct(">II")
_START = len(MARK) + _SIZE.size
_ROOM = 4096 - _START  # PIPE_BUF on Linux


def encode(header: Header, payload: bytes = b"") -> Iterator[bytes]:
    """One message, in parts that are each to be written at once."""
    head = json.dumps(header, separators=(",", ":")).encode()
    lead = _SIZES.pack(len(head), len(payload)) + head
    if "call" in header:
        yield MARK + _SIZE.pack(len(lead) + len(payload)) + lead
        yield payload
        return
    body = lead + payload
    for offset in range(0, len(body), _ROOM):
        piece = body[offset : offset + _ROOM]
        yield MARK + _SIZE.pack(len(piece)) + piece


def write(descriptor: int, header: Header, payload: bytes = b"") -> None:
    for chunk in encode(header, payload):
        write_all(descriptor, chunk)


def write_all(descriptor: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(descriptor, view) :]


def read(descriptor: int) -> Iterator[Message]:
    """The messages that come, until the pipe ends."""
    decoder = Decoder()
    for data in iter(lambda: os.read(descriptor, 1 << 20), b""):
        yield from decoder.feed(data)


class Decoder:
    """Turns a stream of bytes, cut anywhere, back into messages."""

    def __init__(self) -> None:
        self._raw = b""  # what may be the beginning of a chunk
        self._left = 0  # of the chunk that has begun
        self._pieces: "deque[memoryview]" = deque()  # each byte is copied once, when it is taken
        self._held = 0
        self._sizes: Optional[Tuple[int, ...]] = None  # of the header and payload that come next
        self.noise = b""  # the end of what was skipped; it may explain a failed start

    def feed(self, data: bytes) -> List[Message]:
        self._unchunk(self._raw + data)
        messages = []
        while self._held >= (sum(self._sizes) if self._sizes else _SIZES.size):
            if self._sizes:
                head, payload = map(self._take, self._sizes)
                messages.append((json.loads(head.decode()), payload))
                self._sizes = None
            else:
                self._sizes = _SIZES.unpack(self._take(_SIZES.size))
        return messages

    def _take(self, size: int) -> bytes:
        self._held -= size
        taken = []
        while size:
            piece = self._pieces.popleft()
            if len(piece) > size:
                self._pieces.appendleft(piece[size:])
                piece = piece[:size]
            taken.append(piece)
            size -= len(piece)
        return b"".join(taken)

    def _unchunk(self, raw: bytes) -> None:
        at = 0
        while at < len(raw):
            if self._left:
                piece = memoryview(raw)[at : at + self._left]
                self._pieces.append(piece)
                self._held += len(piece)
                self._left -= len(piece)
                at += len(piece)
                continue
            mark = raw.find(MARK, at)
            if mark < 0:
                # The last few bytes may be the beginning of a mark.
                begun = raw.find(MARK[:1], max(at, len(raw) - len(MARK) + 1))
                mark = len(raw) if begun < 0 else begun
            if mark > at:
                self.noise = (self.noise + raw[at:mark])[-2000:]
            at = mark
            if len(raw) < mark + _START:
                break
            self._left, at = _SIZE.unpack_from(raw, mark + len(MARK))[0], mark + _START
        self._raw = raw[at:]
