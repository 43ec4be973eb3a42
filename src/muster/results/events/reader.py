"""The scalars of an event file, as a record for each step."""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Iterator
from typing import IO

from muster.results import cells
from muster.results.cells import Record
from muster.results.events import wire
from muster.results.names import COMMON
from muster.results.sheet import MAX_FIELDS, Sheet

FORMAT = "tensorboard"
_HELD = 200_000  # values; tags are not written in step with each other

# Megatron writes its scalars again with samples or tokens in the place of the step.
_OTHER_AXIS = re.compile(r" vs (?:samples|tokens)$|^steps-vs-|_vs_(?:samples|tokens)$")
_TAGS = {
    r"(?:(?:train(?:ing)?|lm_loss_training)_)?(?:lm_)?loss(?:_train)?|loss_loss": ("loss", 1),
    r"loss_metrics_global_avg_loss|train_samples_train_loss": ("loss", 1),
    r"(?:runtime_|iteration_time_)?iteration_time|time_metrics_end_to_end_s": ("step_time_ms", 1e3),
    r"(?:runtime_|train_)*samples_per_sec(?:ond)?": ("samples_per_s", 1),
    r"(?:runtime_|train_)*tokens_per_sec(?:ond)?": ("tokens_per_s", 1),
    r"throughput_tps": ("tokens_per_s_per_gpu", 1),
    r"runtime_flops_per_sec_per_gpu": ("tflops_per_gpu", 1e-12),
    r"tflops": ("tflops_per_gpu", 1),
    r"memory_max_reserved_gib": ("memory_gib", 1),
}


def read_events(file: IO[bytes]) -> Sheet:
    sheet = Sheet(FORMAT)
    steps: dict[int, Record] = {}
    events = held = 0

    def release(keep: int) -> None:
        for step in sorted(steps)[: len(steps) - keep]:
            sheet.add_step(steps.pop(step))

    try:
        for event in wire.frames(file):
            events += 1
            for step, tag, value in _scalars(event):
                record = steps.setdefault(step, {"step": float(step)})
                if len(record) < MAX_FIELDS and tag != "step":
                    record[tag] = value
                if common := _common_name(tag):
                    record[common[0]] = cells.scaled(value, common[1])
                held += 1
            if held > _HELD:
                release(keep=min(len(steps) // 2, 100))
                held = 0
        release(keep=0)
    except wire.Damaged:
        release(keep=0)
        sheet.section.status = "truncated"
        sheet.note(f"it is cut off or damaged after {events:,} events")
    sheet.section.about["events"] = events
    return sheet


@functools.lru_cache(maxsize=4096)
def _common_name(tag: str) -> tuple[str, float] | None:
    name = cells.field_name(tag)
    if name in COMMON and name != "step":
        return name, 1
    return next((ours for tags, ours in _TAGS.items() if re.fullmatch(tags, name)), None)


def _scalars(event: bytes) -> Iterator[tuple[int, str, float]]:
    parts = dict(wire.fields(event))  # 2 is the step, and 5 the summary
    step = wire.read_varint(parts[2])[0] if 2 in parts else 0
    for _, entry in wire.fields(parts.get(5, b"")):
        value = dict(wire.fields(entry))  # 1 is the tag, 2 a plain number and 8 a tensor
        tag = value.get(1, b"")[:200].decode("utf-8", "replace")
        number = _float(value[2]) if 2 in value else _tensor(value[8]) if 8 in value else None
        if tag and number is not None and not _OTHER_AXIS.search(tag):
            yield step, tag, number


def _tensor(data: bytes) -> float | None:
    """The value of a tensor that holds one number, as TensorFlow 2 writes scalars."""
    parts = dict(wire.fields(data))
    if parts.get(2):  # its shape has dimensions
        return None
    if parts.get(1) in (b"\x01", b"\x02"):  # float, double
        return _float(parts.get(4) or parts.get(5) or parts.get(6, b""))
    whole = parts.get(7) or parts.get(10)
    return float(wire.read_varint(whole)[0]) if whole else None


def _float(data: bytes) -> float | None:
    if len(data) == 8:
        return float(struct.unpack("<d", data)[0])
    # Single precision holds 7 digits. More would turn 7.1 into 7.099999904632568.
    return float(f"{struct.unpack('<f', data)[0]:.7g}") if len(data) == 4 else None
