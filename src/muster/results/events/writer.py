"""Scalars for TensorBoard, for a job that wrote none."""

from __future__ import annotations

import functools
import math
import struct
from pathlib import Path

from muster.core.files import replacing
from muster.results import cells
from muster.results.events import wire
from muster.results.sheet import Sheet

_MOST_VALUES = 100_000  # TensorBoard itself keeps 1,000 steps of a tag, unless told otherwise
_LARGEST_FLOAT = 3.4e38


def write_events(path: Path, sheet: Sheet, wall_time: float) -> None:
    """A record with no step counts by its size, or else by its place. A long log is thinned."""
    total = len(sheet)
    stride = max(1, math.ceil(total * len(sheet.fields) / _MOST_VALUES))
    start = b"\x09" + struct.pack("<d", wall_time)
    path.parent.mkdir(exist_ok=True)
    with replacing(path, binary=True) as file:
        file.write(wire.frame(start + wire.nested(3, b"brain.Event:2")))
        passed = 0
        for batch in sheet.batches():
            size = cells.length(batch)
            first = (total - 1 - passed) % stride  # so that the last record is among them
            kept = cells.rows({name: column[first::stride] for name, column in batch.items()})
            for place, record in zip(range(passed + first, total, stride), kept, strict=False):
                step = record.pop("step", None) if "step" in record else record.get("size_bytes")
                number = int(step) if isinstance(step, float) and abs(step) < 2**62 else place + 1
                summary = wire.nested(5, _values(record))
                file.write(wire.frame(start + b"\x10" + wire.varint(number) + summary))
            passed += size


def _values(record: cells.Record) -> bytes:
    group = f"{record['collective']}/" if "collective" in record else ""
    encoded = []
    for name, value in record.items():
        if isinstance(value, float) and name != "steps":
            single = math.copysign(math.inf, value) if abs(value) > _LARGEST_FLOAT else value
            encoded.append(_before_the_number(group + name) + struct.pack("<f", single))
    return b"".join(encoded)


@functools.lru_cache(maxsize=4096)
def _before_the_number(tag: str) -> bytes:
    return wire.nested(1, wire.nested(1, tag.encode(errors="replace")) + b"\x15" + bytes(4))[:-4]
