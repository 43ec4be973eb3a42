"""Reading an event file: checksummed frames, each with a protocol buffer in it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import IO

from muster_workloads.tfevents import checksum, frame_header

_LARGEST = 1 << 16  # a larger event is an image or a graph, and is passed over


class Damaged(Exception):
    """The file stops early, or its bytes are not what was written."""


def starts_a_frame(head: bytes) -> bool:
    return head[:12] == frame_header(int.from_bytes(head[:8], "little"))


def frames(file: IO[bytes]) -> Iterator[bytes]:
    while head := file.read(12):
        if not starts_a_frame(head):
            raise Damaged
        size = int.from_bytes(head[:8], "little")
        if size <= _LARGEST:
            data = file.read(size)
            if file.read(4) != checksum(data):
                raise Damaged
            yield data
            continue
        left = size + 4
        while left:
            if not (piece := file.read(min(left, 1 << 20))):
                raise Damaged
            left -= len(piece)
        yield b""


def read_varint(data: bytes, at: int = 0) -> tuple[int, int]:
    """The value, as a signed 64-bit number, and where the next thing starts."""
    value = 0
    for place, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value - (value >> 63 << 64), at + place + 1
    raise Damaged


def fields(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Each field's number and its bytes, whatever its type."""
    at = 0
    while at < len(data):
        key, at = (data[at], at + 1) if data[at] < 0x80 else read_varint(data, at)
        kind = key & 7
        if kind == 2:
            size, at = read_varint(data, at)
        else:
            size = read_varint(data, at)[1] - at if kind == 0 else {1: 8, 5: 4}.get(kind, -1)
        if size < 0 or at + size > len(data):
            raise Damaged
        yield key >> 3, data[at : at + size]
        at += size
