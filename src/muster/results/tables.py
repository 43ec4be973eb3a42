"""The tables and the JSON that are derived from the runs' records."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from muster.core.codec import to_plain
from muster.core.record import RunRecord
from muster.results.csvfile import write_csv
from muster.results.names import BOOKKEEPING
from muster.results.store import Store

_MAX_COLUMNS = 500


def results_table(records: Sequence[RunRecord]) -> tuple[list[str], list[list[Any]]]:
    """The columns and rows of results.csv."""
    swept = _in_order(name for record in records for name in record.run.swept)
    metrics = _in_order(name for record in records for name in record.metrics)
    taken = {*BOOKKEEPING, *(name for record in records for name in record.params)}
    columns = ["id", "repeat", *swept, "status", *(_column(name, taken) for name in metrics)]
    rows = [
        [
            record.id,
            record.run.repeat,
            *(record.params.get(name) for name in swept),
            record.status,
            *(record.metrics.get(name) for name in metrics),
        ]
        for record in records
    ]
    return columns, rows


def stored_records(store: Store, run_id: str) -> Iterator[dict[str, Any]]:
    """A row for each step or message size, as `evaluate` last found them."""
    path = store.folder(run_id) / "records.jsonl"
    if path.exists():
        with path.open(encoding="utf-8") as file:
            yield from map(json.loads, file)


def write_results(store: Store, records: Sequence[RunRecord]) -> None:
    write_csv(store.results_csv, *results_table(records))


def write_records(store: Store, records: Sequence[RunRecord]) -> None:
    """records.csv. It is read twice and never held, since it may have millions of rows."""
    swept = _in_order(name for record in records for name in record.run.swept)
    fields: dict[str, Any] = {}
    for record in records:
        for row in stored_records(store, record.id):
            if len(fields) < _MAX_COLUMNS:
                fields.update(row)
    taken = {*BOOKKEEPING, *swept}
    rows = (
        [record.id, record.run.repeat, *map(record.params.get, swept), *map(row.get, fields)]
        for record in records
        for row in stored_records(store, record.id)
    )
    columns = ["id", "repeat", *swept, *(_column(name, taken) for name in fields)]
    write_csv(store.records_csv, columns, rows)


def run_document(record: RunRecord) -> dict[str, Any]:
    """One entry of `"runs"` in what --json prints."""
    return {
        "id": record.id,
        "repeat": record.run.repeat,
        "params": record.params,
        "status": record.status,
        "hosts": record.hosts,
        "attempts": len(record.attempts),
        "metrics": {
            name: int(value) if value.is_integer() and abs(value) < 1e15 else to_plain(value)
            for name, value in record.metrics.items()
        },
        "failure": to_plain(record.failure),
    }


def format_cell(value: Any) -> str:
    """A figure rounded for the eye."""
    if isinstance(value, float):
        return f"{value:.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.5g}"
    return "" if value is None else str(value)


def _in_order(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _column(metric: str, taken: set[str]) -> str:
    return f"metric.{metric}" if metric in taken else metric
