"""Messages between the controller and an agent. Both ends use this module.

A message is a JSON header and a payload of bytes. It travels in marked chunks, each small enough
for one atomic write to a pipe, so whatever else writes there (a login script, or something that
it left running) can only fall between chunks, where it is skipped.
"""

import json
import struct
from typing import Any, Dict, Iterator, List, Tuple

Header = Dict[str, Any]
Message = Tuple[Header, bytes]

MARK = b"\x00\xf5mstr"
_SIZE = struct.Struct(">H")
_SIZES = struct.Struct(">II")
_START = len(MARK) + _SIZE.size
_ROOM = 4096 - _START  # PIPE_BUF on Linux


def encode(header: Header, payload: bytes = b"") -> Iterator[bytes]:
    """The chunks of one message."""
    head = json.dumps(header, separators=(",", ":")).encode()
    body = _SIZES.pack(len(head), len(payload)) + head + payload
    for offset in range(0, len(body), _ROOM):
        piece = body[offset : offset + _ROOM]
        yield MARK + _SIZE.pack(len(piece)) + piece


class Decoder:
    """Turns a stream of bytes, cut anywhere, back into messages."""

    def __init__(self) -> None:
        self._raw = b""
        self._body = bytearray()
        self.noise = b""  # the end of what was skipped; it may explain a failed start

    def feed(self, data: bytes) -> List[Message]:
        self._unchunk(self._raw + data)
        messages = []
        body = self._body
        while len(body) >= _SIZES.size:
            head_size, payload_size = _SIZES.unpack_from(body)
            middle = _SIZES.size + head_size
            end = middle + payload_size
            if len(body) < end:
                break
            header = json.loads(body[_SIZES.size : middle].decode())
            messages.append((header, bytes(body[middle:end])))
            del body[:end]
        return messages

    def _unchunk(self, raw: bytes) -> None:
        at = 0
        while True:
            mark = raw.find(MARK, at)
            if mark < 0:
                # The last few bytes may be the beginning of a mark.
                begun = raw.find(MARK[:1], max(at, len(raw) - len(MARK) + 1))
                mark = len(raw) if begun < 0 else begun
            if mark > at:
                self.noise = (self.noise + raw[at:mark])[-2000:]
            at, start = mark, mark + _START
            if len(raw) < start:
                break
            end = start + _SIZE.unpack_from(raw, start - _SIZE.size)[0]
            if len(raw) < end:
                break
            self._body += raw[start:end]
            at = end
        self._raw = raw[at:]
