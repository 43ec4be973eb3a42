"""What stands beside a table of runs: its warnings, and the reduction that each figure is."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from muster.core.record import RunRecord
from muster.core.text import count

SEPARATOR = " | "  # between the warnings in one cell of a CSV file
_MOST_NAMED = 3


def warnings_of(records: Iterable[RunRecord]) -> list[str]:
    return list(dict.fromkeys(warning for record in records for warning in record.warnings))


def warnings_cell(records: Iterable[RunRecord]) -> str:
    return SEPARATOR.join(" ".join(warning.split()) for warning in warnings_of(records))


class Warnings:
    """Each sentence once, with a number by which a table's rows point to it."""

    def __init__(self, records: Sequence[RunRecord]) -> None:
        self._total = len(records)
        self._runs: dict[str, list[RunRecord]] = {}
        for record in records:
            for warning in record.warnings:
                self._runs.setdefault(warning, []).append(record)
        self._numbers = {warning: number for number, warning in enumerate(self._runs, 1)}

    def __bool__(self) -> bool:
        return bool(self._runs)

    def marks(self, records: Iterable[RunRecord]) -> str:
        numbers = sorted(self._numbers[warning] for warning in warnings_of(records))
        return "".join(f"[{number}]" for number in numbers)

    def lines(self, most: int) -> list[str]:
        lines = [
            f"Warning [{self._numbers[warning]}] for {self._who(runs)}: {warning}"
            for warning, runs in list(self._runs.items())[:most]
        ]
        if rest := len(self._runs) - len(lines):
            lines.append(f"results.csv has {count(rest, 'more warning')}.")
        return lines

    def _who(self, runs: Sequence[RunRecord]) -> str:
        if len(runs) == self._total > 1:
            return f"all {self._total:,} runs"
        if len(runs) > _MOST_NAMED:
            return count(len(runs), "run")
        return ", ".join(record.run.label for record in runs)


def reductions(records: Iterable[RunRecord]) -> dict[str, str]:
    """By metric. Variants may differ, which gives `last or median`."""
    found: dict[str, dict[str, None]] = {}
    for record in records:
        for metric, word in record.reductions.items():
            found.setdefault(metric, {})[word] = None
    return {metric: " or ".join(words) for metric, words in found.items()}


def reductions_line(words: dict[str, str], metrics: Iterable[str]) -> str:
    """Empty where nothing is known, as in the folders of older releases."""
    groups: dict[str, list[str]] = {}
    for metric in dict.fromkeys(metrics):
        if metric in words:
            groups.setdefault(words[metric], []).append(metric)
    parts = [f"{', '.join(names)} ({word})" for word, names in groups.items()]
    return f"Of each run's values: {'; '.join(parts)}." if parts else ""
