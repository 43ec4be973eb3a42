"""From a log in any known format to its records."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO

from muster.core.errors import InputError, suggest
from muster.core.mask import Mask
from muster.results import cells, formats
from muster.results.events import reader as events
from muster.results.events.wire import starts_a_frame
from muster.results.formats.base import Reader, holds
from muster.results.sheet import Sheet
from muster.results.source import Source, stream

# Once a format has given records, others are looked for only this far into the log.
_SEARCHED = 32 << 20


def format_names() -> list[str]:
    return [*(name for reader in formats.readers() for name in reader.names), events.FORMAT]


def parse(
    file: IO[bytes], format: str | None = None, on_text: Callable[[str], None] | None = None
) -> list[Sheet]:
    """A sheet for each format that the log holds, the main one first. `on_text` sees the text."""
    if format and format not in format_names():
        raise InputError(f'there is no format "{format}". {suggest(format, format_names())}')
    source = Source(file)
    if starts_a_frame(source.head) and format in (None, events.FORMAT):
        sheets = [events.read_events(stream(source.chunks()))]
    else:
        kinds = [kind for kind in formats.readers() if format is None or format in kind.names]
        mask = Mask.for_file(Path(str(getattr(file, "name", "/"))))  # a run's log may hold secrets
        sheets = parse_text(map(mask.hide, source.blocks()), kinds, on_text)
    for sheet in sheets:
        inspect(sheet)
        if source.broken:
            sheet.section.status = "truncated"
            sheet.note("it is cut off: the compressed data is not whole")
    return sheets


def parse_text(
    blocks: Iterable[str],
    kinds: Sequence[type[Reader]],
    on_text: Callable[[str], None] | None = None,
) -> list[Sheet]:
    active: dict[type[Reader], Reader] = {}
    waiting, passed, before = list(kinds), 0, ""
    for text in blocks:
        if on_text:
            on_text(text)
        for kind in [kind for kind in waiting if holds(text, kind.markers)]:
            waiting.remove(kind)
            active[kind] = kind()
            if before:  # a format's first lines may come before its marker
                active[kind].read(before)
        for reader in active.values():
            reader.read(text)
        passed, before = passed + len(text), text
        if passed > _SEARCHED and waiting and any(len(r.sheet) > 1 for r in active.values()):
            waiting = []
    for reader in active.values():
        reader.finish()
        reader.sheet.flush()
    found = [active[kind].sheet for kind in kinds if kind in active]
    # InternEvo's lines hold `step=` and `loss=` too.
    if any(sheet.format == "internevo" for sheet in found):
        found = [sheet for sheet in found if sheet.format != "muster"]
    return sorted((sheet for sheet in found if sheet.sections), key=lambda sheet: not len(sheet))


def inspect(sheet: Sheet) -> None:
    """Add the problems that show in the values, whatever the format."""
    tables = Counter(s.about.get("collective") for s in sheet.sections if s.records)
    if "size_bytes" in sheet.fields and (most := max(tables.values(), default=0)) > 1:
        sheet.note(
            f"{most} of its tables are of one collective, or name none. The summary is that of "
            "the last with the largest size; `runs` in `muster parse --json` has each one's"
        )
    checked = [name for name in ("loss", "wrong", "inplace_wrong") if name in sheet.fields]
    once = ({name: [value] for name, value in s.figures.items()} for s in sheet.sections)
    pending = {"loss", "wrong", "inplace_wrong"}
    for source in (sheet.batches() if checked else (), once):
        for batch in source:
            for name in sorted(pending & batch.keys()):
                total = sum(cells.numbers(batch[name]))
                if not math.isfinite(total) or (total and name != "loss"):
                    pending.discard(name)
                    _name_the_value(sheet, name, cells.rows(dict(batch)))


def _name_the_value(sheet: Sheet, name: str, records: Iterable[cells.Record]) -> None:
    for record in records:
        value = record.get(name)
        if isinstance(value, float) and (not math.isfinite(value) if name == "loss" else value):
            step, size = record.get("step"), record.get("size_bytes")
            where = f" at step {step:,.0f}" if isinstance(step, float) else ""
            where = where or (f" at {size:,.0f} bytes" if isinstance(size, float) else "")
            loss = f"the loss is {'NaN' if math.isnan(value) else 'infinite'}"
            sheet.problem((loss if name == "loss" else f"it has {value:g} wrong values") + where)
            return
