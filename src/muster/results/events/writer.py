"""Scalars for TensorBoard, for a job that wrote none."""

from __future__ import annotations

import math
from pathlib import Path

from muster.core.files import replacing
from muster.results import cells
from muster.results.sheet import Sheet
from muster_workloads.tfevents import scalars_event, version_event

_MOST_VALUES = 100_000  # TensorBoard itself keeps 1,000 steps of a tag, unless told otherwise


def write_events(path: Path, sheet: Sheet, wall_time: float) -> None:
    """A record with no step counts by its size, or else by its place. A long log is thinned."""
    total = len(sheet)
    stride = max(1, math.ceil(total * len(sheet.fields) / _MOST_VALUES))
    path.parent.mkdir(exist_ok=True)
    with replacing(path, binary=True) as file:
        file.write(version_event(wall_time))
        passed = 0
        for batch in sheet.batches():
            size = cells.length(batch)
            first = (total - 1 - passed) % stride  # so that the last record is among them
            kept = cells.rows({name: column[first::stride] for name, column in batch.items()})
            for place, record in zip(range(passed + first, total, stride), kept, strict=False):
                step = record.pop("step", None) if "step" in record else record.get("size_bytes")
                number = int(step) if isinstance(step, float) and abs(step) < 2**62 else place + 1
                file.write(scalars_event(wall_time, number, _scalars(record)))
            passed += size


def _scalars(record: cells.Record) -> dict[str, float]:
    group = f"{record['collective']}/" if "collective" in record else ""
    return {group + k: v for k, v in record.items() if isinstance(v, float) and k != "steps"}
