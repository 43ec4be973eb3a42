"""What a run's logs and files say, over all its ranks and attempts."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from muster.core.job import attempt_name
from muster.core.manifest import Run
from muster.results import cells
from muster.results.events import reader as events
from muster.results.figures import Summary, summarize
from muster.results.metrics import Patterns, from_field
from muster.results.names import common_first
from muster.results.parsing import format_names, inspect, parse
from muster.results.sheet import Sheet, merge
from muster.results.store import WORK

KNOWN_FILES = ("**/*tfevents*", "**/flops.log")
_LOG_SUFFIXES = (".log", ".out", ".txt", ".gz")
_PROFILE = "deepspeed-flops"  # of one step, so any other source of records is better
# Once the records are found, the ranks between the first and the last are read only this far.
_OTHER_RANKS = 32 << 20


def rank_logs(folder: Path, attempt: int) -> list[Path]:
    """The first rank's, the last one's (where Megatron prints), and then the others."""
    found = (folder / attempt_name(attempt)).glob("rank-*.log")
    logs = sorted(found, key=lambda path: (len(path.name), path.name))
    return list(dict.fromkeys([*logs[:1], *logs[-1:], *logs]))


def job_files(folder: Path, patterns: Iterable[str]) -> list[Path]:
    work = folder / WORK
    found = (path for pattern in patterns for path in sorted(work.glob(_globbable(pattern))))
    return list(dict.fromkeys(path for path in found if path.is_file()))


def log_files(folder: Path, run: Run) -> list[Path]:
    collected = [p for p in job_files(folder, run.collect) if p.suffix in _LOG_SUFFIXES]
    return list(dict.fromkeys([*job_files(folder, KNOWN_FILES), *collected]))


def _globbable(pattern: str) -> str:
    """pathlib takes `**` only as a whole part of a path, and `.` not at all."""
    parts = [part if part == "**" else re.sub(r"\*+", "*", part) for part in Path(pattern).parts]
    return "/".join(parts) or "*"


class Evidence:
    def __init__(self, folder: Path, run: Run, attempts: Sequence[int]) -> None:
        self._folder, self._run = folder, run
        self.problems: list[str] = []
        self.steps: dict[str, list[float]] = {}  # the first and last one, by attempt
        self._own = Summary()
        self._once: dict[str, float] = {}
        sheets = self._read_ranks(attempts[-1])
        self._add_earlier(sheets, attempts)
        if self._patterns():  # an `after` step may be what prints a figure
            for log in sorted((folder / attempt_name(attempts[-1])).glob("after-*/rank-*.log")):
                self._read([log], self._patterns())
        for sheet in _joined(self._read(log_files(folder, run), Patterns(()))):
            sheets.setdefault(sheet.format, sheet)
        self.sheets = sorted(sheets.values(), key=_precedence)
        for sheet in self.sheets:
            self.problems += sheet.problems
        self.main = next((sheet for sheet in self.sheets if len(sheet)), None)

    def summary(self) -> Summary:
        """The known formats' figures, and then the user's own."""
        found = Summary()
        # The built-in trainer's profile only repeats its log, in a dozen more columns.
        own_lines = self.main is not None and self.main.format == "muster"
        for sheet in self.sheets:
            if not (own_lines and sheet.format == _PROFILE):
                found.fill(summarize(sheet))
        merge(found.figures, self._once)
        for metric in self._run.metrics:
            sheets = self.sheets
            if metric.file:
                files = job_files(self._folder, [metric.file])
                sheets = _joined(self._read(files, Patterns([metric])))
            if metric.source:
                self._own.fill(from_field(metric, sheets))
        # A metric that the user defined never falls back on a built-in one of the same name.
        declared = [metric.name for metric in self._run.metrics]
        summary = Summary()
        for name in common_first(name for name in found.figures if name not in declared):
            summary.adopt(found, name)
        for name in declared:
            summary.adopt(self._own, name)
        return summary

    def _patterns(self) -> Patterns:
        metrics = self._run.metrics
        return Patterns(m for m in metrics if not m.file and m.name not in self._own.figures)

    def _read(self, paths: Iterable[Path], patterns: Patterns) -> list[Sheet]:
        sheets = []
        for path in paths:
            try:
                with path.open("rb") as file:
                    sheets += parse(file, on_text=patterns.search)
            except (FileNotFoundError, PermissionError):
                continue  # it is then as if the job had not written it
        self._own.fill(patterns.summary())
        return sheets

    def _read_ranks(self, attempt: int, last: bool = True) -> dict[str, Sheet]:
        """Each format and each pattern counts from the first rank that has it, so that what every
        rank prints counts once."""
        sheets: dict[str, Sheet] = {}
        spent = 0
        for place, log in enumerate(rank_logs(self._folder, attempt)):
            patterns = self._patterns() if last else Patterns(())
            if place > 1 and not patterns and any(map(_has_steps, sheets.values())):
                spent += log.stat().st_size
                if spent > _OTHER_RANKS or not last:
                    break
            for sheet in self._read([log], patterns):
                first = sheets.setdefault(sheet.format, sheet)
                if _worth(sheet) > _worth(first):
                    sheets[sheet.format], sheet = sheet, first
                if last and sheet is not sheets[sheet.format]:
                    self.problems += [f"{problem} in {log.name}" for problem in sheet.problems]
                if last and not len(sheet):  # such as Megatron's memory, which some ranks print
                    merge(self._once, summarize(sheet).figures)
        return sheets

    def _add_earlier(self, sheets: dict[str, Sheet], attempts: Sequence[int]) -> None:
        """An attempt that resumed from a checkpoint has only the later steps."""
        for attempt in reversed(attempts[:-1]):
            later = min(filter(_has_steps, sheets.values()), key=_precedence, default=None)
            if later is not None and "step" in later.fields and not self.steps:
                self.steps[str(attempts[-1])] = list(_step_range(later))
            if later is not None and _step_range(later)[0] <= 1:
                return
            found = self._read_ranks(attempt, last=False).values()
            earlier = min(filter(_has_steps, found), key=_precedence, default=None)
            if earlier is None or "step" not in earlier.fields:
                continue
            self.steps[str(attempt)] = list(_step_range(earlier))
            if later is not None:
                sheets[later.format] = _stitched(earlier, later)
            elif "steps" in earlier.fields and earlier.sections[-1].status == "complete":
                sheets[earlier.format] = earlier  # it had finished its steps when it was stopped


def _has_steps(sheet: Sheet) -> bool:
    return bool(len(sheet)) and sheet.format != _PROFILE


def _worth(sheet: Sheet) -> tuple[bool, bool]:
    """In a pipeline, only the last stage has the loss."""
    return bool(len(sheet)), "loss" in sheet.fields


def _precedence(sheet: Sheet) -> tuple[bool, bool, int]:
    names = format_names()
    place = names.index(sheet.format) if sheet.format in names else 0
    return not len(sheet), sheet.format == _PROFILE, place


def _step_range(sheet: Sheet) -> tuple[float, float]:
    steps = [cells.numbers(batch.get("step", ())) for batch in sheet.batches()]
    ends = [end for some in steps if some for end in (min(some), max(some))] or [0.0]
    return min(ends), max(ends)


def _stitched(earlier: Sheet, later: Sheet) -> Sheet:
    """`later` replaces `earlier` from its own first step on."""
    limit = _step_range(later)[0]
    whole = Sheet(later.format)
    whole.problems, whole.notes = list(later.problems), later.notes
    for sheet in (earlier, later):
        for section in sheet.sections:
            whole.begin(section.status).figures = section.figures
            for batch in sheet.batches(section):
                if sheet is earlier:
                    steps = batch.get("step", ())
                    kept = sum(isinstance(step, float) and step < limit for step in steps)
                    batch = {name: column[:kept] for name, column in batch.items()}
                whole.add_batch(batch)
    inspect(whole)
    return whole


def _joined(sheets: list[Sheet]) -> list[Sheet]:
    """A job writes a new event file at each start, and their names sort by time."""
    joined: Sheet | None = None
    for sheet in sheets:
        if sheet.format == events.FORMAT and len(sheet):
            if joined is None:
                joined = sheet
            elif sheet.fields.keys() >= {n for n in ("loss", "step") if n in joined.fields}:
                joined = _stitched(joined, sheet)
    return sheets if joined is None else [joined, *sheets]
