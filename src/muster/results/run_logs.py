"""What a run's logs and files say, over all its ranks and attempts."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from muster.core.job import attempt_name
from muster.core.manifest import Run
from muster.core.measures import Metric
from muster.core.record import Attempt
from muster.core.text import natural_order
from muster.results import cells
from muster.results.cells import Record
from muster.results.figures import Summary, printed_once, summarize
from muster.results.joining import Output, joined, read_output
from muster.results.log_rules import broken_rules
from muster.results.metrics import from_field, from_matches
from muster.results.names import common_first, reduction
from muster.results.parsing import PATTERN, PROFILE, precedence
from muster.results.runfiles import Writers, alike, host_of_rank, job_files, log_files, rank_logs
from muster.results.sheet import Sheet, merge

_TOTAL, _PER_GPU = "tokens_per_s", "tokens_per_s_per_gpu"
_OF_MANY_GPUS = {"tokens_s_device", "perf_throughput"}
_Origin = tuple[str, str]  # a host, and the words that name its log at the end of a message


class RunLogs:
    """Each format and each figure counts from the first rank that has it, so that what every rank
    prints counts once. Files give what the ranks' logs do not."""

    def __init__(
        self, folder: Path, run: Run, attempts: Sequence[Attempt], units: Mapping[str, str] = {}
    ) -> None:
        self._folder, self._run, self._attempts = folder, run, attempts
        self._hosts = [host.name for host in attempts[-1].hosts]
        self._ended_well = attempts[-1].status == "ok"
        self._writers = Writers(folder, run, self._hosts)
        self.units = dict(units)  # of the metrics whose names have none
        # By problem, the rank in whose log it is.
        self.blamed = broken_rules(run.log_rules, rank_logs(folder, attempts[-1].number))
        self.problems = list(self.blamed)
        self.warnings: list[str] = []
        self.steps: dict[str, list[float]] = {}  # the first and last one, by attempt
        self.ranges: dict[str, dict[str, list[float]]] = {}  # as in Findings
        self.unlike: list[int] = []  # the first of each row of ranks with the same logs
        self._best: dict[str, Sheet] = {}  # by format
        self._once: dict[str, Record] = {}  # by format
        self._own = Summary()  # the metrics that the user defined
        self._sources: dict[str, str] = {}  # by metric, the kind of source that first gave it
        self._doubts: dict[str, str] = {}  # by metric, what is amiss on some rank

        in_logs = [metric for metric in run.metrics if not metric.file]
        for rank, origins, output in self._ranks(in_logs):
            self.unlike.append(rank)
            known = len(self.problems)
            self._take("rank", origins, output, in_logs)
            self.blamed = dict.fromkeys(self.problems[known:], rank) | self.blamed
        self._read_after_steps(
            [m for m in in_logs if _is_one_figure(m) and m.name not in self._own]
        )
        files = log_files(folder, run, self._hosts)
        if not run.services:  # which write there too, and a file does not say whose it is
            self._read_files(files, [metric for metric in in_logs if metric.source])
        for metric in run.metrics:
            if metric.file and metric.gives_records:
                self._read_own_steps(metric)
            elif metric.file:
                self._read_own_files(metric)

        for name, sheet in self._best.items():
            if not sheet.by_size:
                for section in sheet.sections:
                    section.figures = {}
                sheet.section.figures = self._once[name]
        self.sheets = sorted(self._best.values(), key=precedence)
        self.main = next((sheet for sheet in self.sheets if len(sheet)), None)
        for metric in in_logs:
            if metric.source:
                self._own.fill(self._from_field(metric, self.sheets))
        self.summary = self._with_own(self._known(self.sheets), self._own)
        self.warnings += self.summary.warnings.values()
        lacking = any(m.source and m.name not in self.summary for m in in_logs)
        if run.services and files and (lacking or not self.summary.figures):
            self.warnings.append(
                f"{files[0].name} is not read, since a service may have written it. To read a "
                "file of the job's, give a metric the key `file`"
            )
        for name, doubt in self._doubts.items():
            if math.isfinite(self.summary.figures.get(name, math.nan)):
                self.warnings.append(doubt)

    def _ranks(self, metrics: Sequence[Metric]) -> Iterator[tuple[int, list[_Origin], Output]]:
        """What the ranks printed in all the attempts. Logs that are the same are read once."""
        attempts = [(a, rank_logs(self._folder, a.number)) for a in reversed(self._attempts)]
        retried = len(attempts) > 1
        groups = alike([logs for _, logs in attempts])
        for ranks in groups:
            whole, rank = Output(), ranks[0]
            any_loss = True  # until a later attempt has a loss, and so has done that work again
            for attempt, logs in attempts:
                if rank not in logs:
                    continue
                ended_well = attempt.status == "ok"
                output = read_output([logs[rank]], metrics, ended_well, retried, any_loss)
                any_loss &= not output.has_loss
                if retried and (steps := output.steps):
                    self.steps.setdefault(str(attempt.number), list(steps))
                if whole:
                    whole = joined(output, whole)
                else:
                    whole, hosts = output, [host.name for host in attempt.hosts]
                    wheres = {r: f" in {logs[r].name}" * (r != groups[0][0]) for r in ranks}
            yield rank, [(host_of_rank(self._run, hosts, r), wheres[r]) for r in ranks], whole

    def _read_after_steps(self, metrics: Sequence[Metric]) -> None:
        """An `after` step may be what prints a figure."""
        attempt = self._folder / attempt_name(self._attempts[-1].number)
        for log in sorted(attempt.glob("after-*/rank-*.log"), key=natural_order) if metrics else ():
            output = Output(matches=read_output([log], metrics, self._ended_well).matches)
            node = int(log.stem.removeprefix("rank-"))  # a step has one process on a node
            host = self._hosts[node] if node < len(self._hosts) else ""
            where = f" in {log.parent.name}/{log.name}"
            self._take(log.parent.name, [(host, where)], output, metrics)

    def _read_files(self, files: Sequence[Path], metrics: Sequence[Metric]) -> None:
        """Files whose names differ only in their numbers go on from one another."""
        series: dict[tuple[str, tuple[str, int | None]], list[Path]] = {}
        for path in sorted(files, key=self._writers.is_copy):
            writer = self._writers.of(path)
            name = "events" if "tfevents" in path.name else re.sub(r"\d+", "", path.name)
            series.setdefault((name, writer), []).append(path)
        seen: set[tuple[object, str]] = set()
        for (_, writer), paths in series.items():
            output = read_output(paths, ended_well=self._ended_well)
            # One writer's other files are about other things, and not about other ranks.
            again = any((writer, name) in seen for name in output.sheets)
            seen.update((writer, name) for name in output.sheets)
            self._take("file", [(writer[0], f" in {paths[-1].name}")], output, metrics, again)

    def _read_own_steps(self, metric: Metric) -> None:
        paths = job_files(self._folder, [metric.file or ""])
        paths = [path for path in paths if not self._writers.is_copy(path)] or paths
        found = read_output(paths, [metric], self._ended_well).sheets
        output = Output({name: sheet for name, sheet in found.items() if name == PATTERN})
        self._take("file", [("", f" in {metric.file}")], output, ())

    def _read_own_files(self, metric: Metric) -> None:
        every = job_files(self._folder, [metric.file or ""], self._hosts)
        groups: dict[tuple[str, int | None], list[Path]] = {}
        for path in every:
            groups.setdefault(self._writers.of(path), []).append(path)
        for (host, _), paths in groups.items() if len(groups) > 1 else ():
            where = f" in {paths[-1].name} of {host}"
            self._note_host("file", host, where, self._of_own_files(metric, paths, where))
        paths = job_files(self._folder, [metric.file or ""])
        if metric.reduce in (None, "first", "last"):
            paths = [path for path in paths if not self._writers.is_copy(path)] or paths
        self._own.fill(self._of_own_files(metric, paths, f" in {metric.file}"))

    def _of_own_files(self, metric: Metric, paths: Sequence[Path], where: str) -> Summary:
        output = read_output(paths, [metric], self._ended_well)
        problems = output.problems if metric.source else []
        own = self._defined(output, [metric], problems)
        self.problems += [problem + where for problem in problems]
        return own

    def _take(
        self,
        source: str,
        origins: Iterable[_Origin],
        output: Output,
        metrics: Sequence[Metric],
        again: bool = False,
    ) -> None:
        self.warnings += output.warnings
        problems = output.problems
        own = self._defined(output, metrics, problems)
        for metric in metrics:
            if metric.pattern:
                self._own.adopt(own, metric.name)
        known = self._known(sorted(output.sheets.values(), key=precedence))
        summary = self._with_own(known, own)
        for host, where in origins:
            self.problems += [problem + where for problem in problems]
            self._note_host(source, host, where, summary, again)
        for name, sheet in output.sheets.items():
            best = self._best.setdefault(name, sheet)
            if _worth(sheet) > _worth(best) and (source == "rank" or not len(best)):
                self._best[name] = sheet
            self._best[name].numeric |= best.numeric | sheet.numeric
            # Megatron's memory is the peak over the ranks that print it.
            once, printed = self._once.setdefault(name, {}), printed_once(sheet.sections)
            new = (n for n in printed if n not in once or reduction(n) in ("max", "sum"))
            merge(once, {n: printed[n] for n in new})

    def _defined(self, output: Output, metrics: Sequence[Metric], problems: list[str]) -> Summary:
        """The user's metrics. What is wrong with them is added to `problems`."""
        summary = Summary()
        for metric in metrics:
            if metric.source:
                sheets = sorted(output.sheets.values(), key=precedence)
                summary.fill(self._from_field(metric, sheets))
            elif metric.name in output.matches:
                found, faults = from_matches(metric, output.matches[metric.name], self.units)
                problems += faults
                if metric.reduce == "sum" and metric.name in output.recounted:
                    found.warnings.setdefault(
                        metric.name,
                        f"{metric.name} adds up several attempts. The log names no step for its "
                        "matches, so work that was done twice counts twice",
                    )
                summary.fill(found)
        return summary

    def _from_field(self, metric: Metric, sheets: Sequence[Sheet]) -> Summary:
        found = from_field(metric, sheets)
        if metric.source == _TOTAL and metric.name not in found and self._ranks_are_gpus(sheets):
            each = from_field(replace(metric, source=_PER_GPU), sheets)
            self._add_total(each, metric.name, found, metric.name)
        return found

    def _known(self, sheets: Sequence[Sheet]) -> Summary:
        """The figures of the known formats."""
        found = Summary()
        # The built-in trainer's profile only repeats its log, in a dozen more columns.
        own_lines = bool(sheets) and sheets[0].format == "muster" and len(sheets[0]) > 0
        for sheet in sheets:
            if not (own_lines and sheet.format == PROFILE):
                found.fill(summarize(sheet))
        if self._ranks_are_gpus(sheets):
            self._add_total(found, _PER_GPU, found, _TOTAL)
        return found

    def _ranks_are_gpus(self, sheets: Sequence[Sheet]) -> bool:
        """One process of MaxText or veRL may drive any number of them."""
        one_for_a_node = self._run.ranks_per_node == 1 and not self._run.per_accelerator
        return not (one_for_a_node and any(_OF_MANY_GPUS & s.fields.keys() for s in sheets))

    def _add_total(self, each: Summary, name: str, into: Summary, as_name: str) -> None:
        """`tokens_per_s` is of all GPUs together, whichever of the two the program prints."""
        if name in each.figures and as_name not in into:
            total = cells.scaled(each.figures[name], self._run.world_size)
            into.put(as_name, total, each.reductions[name])

    def _with_own(self, known: Summary, own: Summary) -> Summary:
        """A metric that the user defined never falls back on a built-in one of the same name."""
        declared = [metric.name for metric in self._run.metrics if not metric.gives_records]
        summary = Summary()
        for name in common_first(name for name in known.names if name not in declared):
            summary.adopt(known, name)
        for name in declared:
            summary.adopt(own, name)
        return summary

    def _note_host(
        self, source: str, host: str, where: str, summary: Summary, again: bool = False
    ) -> None:
        """A value that cannot be read counts as NaN, which meets no limit."""
        for name in summary.names:
            if self._sources.setdefault(name, source) != source:
                continue
            value = summary.figures.get(name, math.nan)
            if math.isnan(value):
                said = "cannot be read" if name not in summary.figures else "is NaN"
                self._doubts.setdefault(name, f"{name} {said}{where}")
            known = self.ranges.setdefault(host, {}) if host else {}
            if name not in known:
                known[name] = [value] * 3
            elif not again:
                first, low, high = known[name]
                spoilt = math.isnan(value) or math.isnan(low)
                ends = [math.nan] * 2 if spoilt else [min(low, value), max(high, value)]
                known[name] = [first, *ends]


def _is_one_figure(metric: Metric) -> bool:
    return bool(metric.pattern) and not metric.gives_records


def _worth(sheet: Sheet) -> tuple[bool, bool]:
    """In a pipeline, only the last stage has the loss."""
    return bool(len(sheet)), "loss" in sheet.fields
