"""Scalars in TensorBoard's event file, written here because nodes need not have its package.

The file is a series of records with CRC-32C sums, each holding a protocol buffer `Event`.
"""

from __future__ import annotations

import functools
import os
import socket
import struct
import time
from collections.abc import Mapping
from pathlib import Path

# Field numbers.
_WALL_TIME, _STEP, _FILE_VERSION, _SUMMARY, _SESSION_LOG = 1, 2, 3, 5, 7
_VALUE, _TAG, _SIMPLE_VALUE, _STATUS = 1, 1, 2, 1
_START = 1


class EventFile:
    def __init__(self, folder: Path, first_step: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{os.getpid()}"
        self._path = folder / name
        self._write(0, _bytes(_FILE_VERSION, b"brain.Event:2"))
        # This makes TensorBoard drop what an earlier attempt logged from that step on.
        self._write(first_step, _bytes(_SESSION_LOG, _whole(_STATUS, _START)))

    def add(self, step: int, scalars: Mapping[str, float]) -> None:
        values = (
            _bytes(_TAG, name.encode()) + struct.pack("<Bf", _SIMPLE_VALUE << 3 | 5, value)
            for name, value in scalars.items()
        )
        self._write(step, _bytes(_SUMMARY, b"".join(_bytes(_VALUE, value) for value in values)))

    def _write(self, step: int, content: bytes) -> None:
        event = struct.pack("<Bd", _WALL_TIME << 3 | 1, time.time()) + _whole(_STEP, step) + content
        length = struct.pack("<Q", len(event))
        with self._path.open("ab") as file:
            file.write(length + _checksum(length) + event + _checksum(event))


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _whole(field: int, number: int) -> bytes:
    return _varint(field << 3) + _varint(number)


def _bytes(field: int, data: bytes) -> bytes:
    return _varint(field << 3 | 2) + _varint(len(data)) + data


@functools.cache
def _remainder(byte: int) -> int:
    for _ in range(8):
        byte = byte >> 1 ^ (0x82F63B78 if byte & 1 else 0)
    return byte


def _checksum(data: bytes) -> bytes:
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _remainder((crc ^ byte) & 0xFF) ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
