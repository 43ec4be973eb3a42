"""From what a run left in its folder to its figures."""

from __future__ import annotations

import json

from muster.core.codec import to_plain
from muster.core.files import replacing
from muster.core.manifest import Run
from muster.core.record import RunRecord
from muster.results.metrics import measure
from muster.results.store import WORK, Store

BAD_RESULT = "bad-result"  # the cause for a run that exited 0 with output that cannot be right


def wanted_files(run: Run) -> list[str]:
    """Patterns for what must come back from the run's folder on the nodes."""
    own = [metric.file for metric in run.metrics if metric.file]
    return [*run.collect, *own]


def evaluate(store: Store, record: RunRecord) -> None:
    """Read the record's metrics afresh from its logs and files, and save it."""
    folder = store.folder(record.id)
    if record.attempts:
        ranks = record.run.world_size
        order = dict.fromkeys([0, ranks - 1, *range(ranks)])
        logs = [store.log(record.id, record.attempts[-1].number, rank) for rank in order]
        # Logs that were deleted to save space leave the figures as they were.
        if logs[0].exists():
            with replacing(folder / "records.jsonl") as file:
                record.metrics = measure(
                    record.run.metrics,
                    logs,
                    folder / WORK,
                    lambda row: print(json.dumps(to_plain(row)), file=file),
                )
    store.save(record)


def redeemed(store: Store, stored: RunRecord, run: Run) -> bool:
    """Whether a run that was failed for its output alone is sound under `run`'s metrics, so that
    it need not run again. Writes nothing."""
    rejected = stored.failure is not None and stored.failure.cause == BAD_RESULT
    return rejected and stored.run.metrics != run.metrics
