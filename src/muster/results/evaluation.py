"""From what a run left in its folder to its figures, and whether they can be trusted."""

from __future__ import annotations

from pathlib import Path

from muster.core import lifecycle
from muster.core.codec import digest
from muster.core.job import attempt_name
from muster.core.manifest import Run
from muster.core.mask import MASK_FILE
from muster.core.measures import Expect
from muster.core.record import Failure, RunRecord
from muster.core.version import VERSION
from muster.results import units
from muster.results.byhost import by_host
from muster.results.curves import curves
from muster.results.doubts import separate_worlds, stopped_early
from muster.results.events import reader as events
from muster.results.events.writer import replace_events
from muster.results.formats.osu import short_table
from muster.results.goodput import kept_work, time_spent
from muster.results.parsed_run import ParsedRun, load_parsed_run, save_parsed_run
from muster.results.parsing import PATTERN
from muster.results.run_logs import RunLogs
from muster.results.runfiles import KNOWN_FILES, job_files, log_files, rank_logs
from muster.results.steppatterns import figure_names
from muster.sizing.rates import derive
from muster.store.files import Store

_RULES = 8  # raise it when the same logs would give other findings
_MOST_MESSAGES = 20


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
        findings = load_parsed_run(folder)
        key = _key(folder, record)
        if findings is None or findings.key != key:
            findings = _find(store, record, key)
        _take_figures(record, findings, expect)
        if record.attempts[-1].status == "ok" and (record.status == "ok" or is_rejected(record)):
            log = str(logs.get(findings.blamed, logs[min(logs)]).relative_to(store.root))
            lifecycle.judge_output(record, _objection(record.run, findings, expect, log))
    store.save(record)


def passes_now(store: Store, stored: RunRecord, run: Run, expect: Expect | None) -> bool:
    """Whether a run that was failed for its output alone is sound under `run`'s metrics, so that
    it need not run again. Writes nothing."""
    if not is_rejected(stored) or not stored.attempts:
        return False
    folder = store.folder(stored.id)
    if not rank_logs(folder, stored.attempts[-1].number):
        return False
    return _objection(run, _findings(RunLogs(folder, run, stored.attempts)), expect, "") is None


def _take_figures(record: RunRecord, findings: ParsedRun, expect: Expect | None) -> None:
    """What the job printed outranks what follows from its `model:` block."""
    run, figures = record.run, findings.figures
    taken = {*figures, *findings.refused, *figure_names(run.metrics)}
    rates = derive(run.model, figures.get("step_time_ms"), run.world_size)
    rates = {name: value for name, value in rates.items() if name not in taken}
    record.metrics = figures | rates
    derived = dict.fromkeys(rates, findings.reductions.get("step_time_ms", "median"))
    record.reductions = findings.reductions | derived
    record.by_host = by_host(run, findings, expect)
    record.time_spent = time_spent(record.attempts, findings.work, findings.steps)
    record.output_warnings = findings.warnings


def is_rejected(record: RunRecord) -> bool:
    """It was failed for its output. No other failure points at the ranks of a good attempt."""
    if not (record.attempts and record.failure and record.failure.log):
        return False
    last = record.attempts[-1]
    return last.status == "ok" and Path(record.failure.log).parent.name == attempt_name(last.number)


def _key(folder: Path, record: RunRecord) -> str:
    run, last = record.run, record.attempts[-1]
    paths = [
        *sorted((folder / attempt_name(last.number)).rglob("*.log")),
        *log_files(folder, run, record.hosts),
        *job_files(folder, [metric.file for metric in run.metrics if metric.file], record.hosts),
        *folder.glob(MASK_FILE),
    ]
    states = [(path.name, (stat := path.stat()).st_size, stat.st_mtime_ns) for path in paths]
    asked = [*run.metrics, *run.log_rules]
    return digest([VERSION, _RULES, asked, len(record.attempts), last.status, states])


def _findings(evidence: RunLogs) -> ParsedRun:
    summary = evidence.summary
    return ParsedRun(
        formats=[sheet.format for sheet in evidence.sheets],
        figures=summary.figures,
        spread=summary.spread,
        reductions=summary.reductions,
        refused=sorted(summary.refused),
        units={name: unit for name, unit in evidence.units.items() if unit},
        ranges=evidence.ranges,
        problems=list(dict.fromkeys(evidence.problems))[:_MOST_MESSAGES],
        blamed=evidence.blamed.get(evidence.problems[0], 0) if evidence.problems else 0,
        steps=evidence.steps,
        notes=[note for sheet in evidence.sheets for note in sheet.notes],
    )


def _units_of_column(store: Store, run_id: str, own: dict[str, str]) -> dict[str, str]:
    """The units in which the experiment's other runs give these metrics, where they differ."""
    others = (load_parsed_run(f) for f in store.folder(run_id).parent.iterdir() if f.name != run_id)
    wanted, differing = {name: unit for name, unit in own.items() if units.measure(unit)}, {}
    for other in filter(None, others if wanted else ()):
        for name in wanted.keys() & other.units.keys():
            unit = wanted.pop(name)
            if units.convert(1, unit, other.units[name]) not in (None, 1):
                differing[name] = other.units[name]
        if not wanted:
            break
    return differing


def _find(store: Store, record: RunRecord, key: str) -> ParsedRun:
    folder, run, last = store.folder(record.id), record.run, record.attempts[-1]
    evidence = RunLogs(folder, run, record.attempts)
    if others := _units_of_column(store, record.id, evidence.units):
        evidence = RunLogs(folder, run, record.attempts, others)
    findings, main = _findings(evidence), evidence.main
    warnings: list[str | None] = []
    if last.status == "ok":  # a failure says more than these
        if len(logs := rank_logs(folder, last.number)) > 1:
            unlike = [logs[rank] for rank in evidence.unlike if rank in logs]
            warnings.append(separate_worlds(run, unlike, last.torchrun_nodes))
        warnings.append(None if main is None else stopped_early(main))
        warnings += (short_table(sheet, run.command) for sheet in evidence.sheets)
    distinct = dict.fromkeys(filter(None, [*warnings, *evidence.warnings]))
    findings.key, findings.warnings = key, [f"{text}." for text in distinct][:_MOST_MESSAGES]
    if main is not None:
        findings.against = next((x for x in ("step", "size_bytes") if x in main.fields), "record")
        findings.curves, findings.work = curves(main), kept_work(main)
        replace_events(folder, run, None if events.FORMAT in findings.formats else main)
    save_parsed_run(folder, findings, main)
    return findings


def _objection(run: Run, findings: ParsedRun, expect: Expect | None, log: str) -> Failure | None:
    figures, problems = findings.figures, list(findings.problems)
    advice = "Its figures cannot be trusted. Look at its log."
    declared = [metric.name for metric in run.metrics]
    given = {*figures, *findings.refused}
    if PATTERN in findings.formats:
        given.update(metric.name for metric in run.metrics if metric.gives_records)
    if not problems and figures.get("wrong"):
        problems.append(f"it has {figures['wrong']:g} wrong values")
    if not problems and declared and given.isdisjoint(declared):
        problems.append(f"it gave none of its metrics ({', '.join(declared)})")
        advice = "Hold `metrics` against its log. Once they match, it need not run again."
    if not problems and expect and expect.checks_figures and not given:
        problems.append("it gave no metrics at all, though `expect` needs some")
        advice = "If its log is in no known format, give `metrics` a pattern for each figure."
    if not problems:
        return None
    message = f"the job exited 0, but {problems[0]}."
    return Failure("unknown", message, advice, lines=tuple(problems[1:]), log=log)
