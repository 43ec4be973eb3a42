"""From what a run left in its folder to its figures, and whether they can be trusted."""

from __future__ import annotations

import math
import time
from pathlib import Path

from muster.core.codec import digest
from muster.core.job import attempt_name
from muster.core.manifest import Run
from muster.core.mask import MASK_FILE
from muster.core.measures import Expect
from muster.core.record import Failure, RunRecord
from muster.core.version import VERSION
from muster.results.curves import curves
from muster.results.events import reader as events
from muster.results.events.writer import write_events
from muster.results.evidence import KNOWN_FILES, Evidence, job_files, log_files, rank_logs
from muster.results.findings import Findings, load_findings, save_findings
from muster.results.store import Store
from muster.sizing.rates import derive

_EXITED_WELL = "the job exited 0, but"
_EVENTS = "tensorboard/events.out.tfevents.0.muster"


def wanted_files(run: Run) -> list[str]:
    """Patterns for what must come back from the run's folder on the nodes."""
    own = [metric.file for metric in run.metrics if metric.file]
    return [*run.collect, *own, *KNOWN_FILES]


def evaluate(store: Store, record: RunRecord, expect: Expect | None) -> None:
    """Read the record's metrics from its logs and files, and save it.

    A run whose last attempt is `ok` becomes `failed` if its output cannot be right, and `ok` again
    if a change to its metrics has put that right.
    """
    folder = store.folder(record.id)
    # Logs that were deleted to save space leave the figures as they were.
    if record.attempts and (logs := rank_logs(folder, record.attempts[-1].number)):
        findings = load_findings(folder)
        key = _key(folder, record)
        if findings is None or findings.key != key:
            findings = _find(folder, record, key)
        record.metrics = _with_rates(record.run, findings.figures)
        if record.attempts[-1].status == "ok" and (record.status == "ok" or _rejected(record)):
            log = str(logs[0].relative_to(store.root))
            record.failure = _objection(record.run, findings, expect, log)
            record.status = "failed" if record.failure else "ok"
    store.save(record)


def redeemed(store: Store, stored: RunRecord, run: Run, expect: Expect | None) -> bool:
    """Whether a run that was failed for its output alone is sound under `run`'s metrics, so that
    it need not run again. Writes nothing."""
    if not _rejected(stored) or not stored.attempts:
        return False
    folder, attempts = store.folder(stored.id), [attempt.number for attempt in stored.attempts]
    if not rank_logs(folder, attempts[-1]):
        return False
    evidence = Evidence(folder, run, attempts)
    findings = Findings(figures=evidence.summary().figures, problems=evidence.problems)
    return _objection(run, findings, expect, "") is None


def _with_rates(run: Run, figures: dict[str, float]) -> dict[str, float]:
    """What the job printed outranks what follows from its `model:` block."""
    rates = derive(run.model, figures.get("step_time_ms"), run.world_size)
    declared = {metric.name for metric in run.metrics}
    return figures | {n: v for n, v in rates.items() if n not in figures and n not in declared}


def _rejected(record: RunRecord) -> bool:
    """It exited 0, and was failed for its output."""
    return record.failure is not None and record.failure.message.startswith(_EXITED_WELL)


def _key(folder: Path, record: RunRecord) -> str:
    run = record.run
    paths = [
        *sorted((folder / attempt_name(record.attempts[-1].number)).glob("*.log")),
        *log_files(folder, run),
        *folder.glob(MASK_FILE),
        *job_files(folder, [metric.file for metric in run.metrics if metric.file]),
    ]
    states = [(path.name, (stat := path.stat()).st_size, stat.st_mtime_ns) for path in paths]
    return digest([VERSION, run.metrics, len(record.attempts), states])


def _find(folder: Path, record: RunRecord, key: str) -> Findings:
    evidence = Evidence(folder, record.run, [attempt.number for attempt in record.attempts])
    summary, main = evidence.summary(), evidence.main
    findings = Findings(
        key=key,
        formats=[sheet.format for sheet in evidence.sheets],
        figures=summary.figures,
        spread=summary.spread,
        problems=evidence.problems[:20],
        steps=evidence.steps,
        notes=[note for sheet in evidence.sheets for note in sheet.notes],
    )
    if main is not None:
        findings.against = next((x for x in ("step", "size_bytes") if x in main.fields), "record")
        findings.curves = curves(main)
        if events.FORMAT not in findings.formats:
            write_events(folder / _EVENTS, main, time.time())
    save_findings(folder, findings, main)
    return findings


def _objection(run: Run, findings: Findings, expect: Expect | None, log: str) -> Failure | None:
    figures, problems = findings.figures, list(findings.problems)
    advice = "Its figures cannot be trusted. Look at its log."
    declared = [metric.name for metric in run.metrics]
    if not problems and not math.isfinite(figures.get("loss", 0)):
        problems.append(f"the loss is {'NaN' if math.isnan(figures['loss']) else 'infinite'}")
    if not problems and figures.get("wrong"):
        problems.append(f"it has {figures['wrong']:g} wrong values")
    if not problems and declared and not figures.keys() & set(declared):
        problems.append(f"it gave none of its metrics ({', '.join(declared)})")
        advice = "Hold `metrics` against its log. Once they match, it need not run again."
    if not problems and expect and expect.checks_figures and not figures:
        problems.append("it gave no metrics at all, though `expect` needs some")
        advice = "If its log is in no known format, give `metrics` a pattern for each figure."
    if not problems:
        return None
    message = f"{_EXITED_WELL} {problems[0]}."
    return Failure("unknown", message, advice, lines=tuple(problems[1:]), log=log)
