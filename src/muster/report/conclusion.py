"""The end of an experiment: its verdict, and every file that is derived from its records."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from muster.core.files import replacing
from muster.core.manifest import Manifest
from muster.core.record import RunRecord
from muster.report.data import Choices, ReportData
from muster.report.page import render
from muster.results import harness, tables, verdict
from muster.results.verdict import Check
from muster.store.files import Store
from muster.store.folder import Folder


def finalize(
    store: Store,
    manifest: Manifest,
    records: Sequence[RunRecord],
    junit: Path | None = None,
    metrics_file: Path | None = None,
) -> list[Check]:
    """Write results.csv, records.csv and report.html, and return what `expect` came to."""
    if not records:  # it was interrupted before it began, and the old tables stay
        return []
    checks = verdict.judge(store, manifest, records)
    tables.write_results(store, records)
    tables.write_records(store, records)
    subject = ReportData([Folder(store, manifest, list(records))], [checks])
    with replacing(store.report, binary=True) as file:
        file.write(render(subject, Choices(), store.report))
    if junit:
        harness.write_verdicts(junit, manifest, records, checks)
    if metrics_file:
        harness.write_metrics(metrics_file, records)
    return checks
