"""What to measure in a run, and what to expect of it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

Reduce = Literal["last", "first", "min", "max", "sum", "mean", "median"]
Better = Literal["higher", "lower"]


@dataclass(frozen=True)
class Metric:
    """A figure that the user defines, by a pattern or from a field of a known log format."""

    name: str
    pattern: str | None = None
    source: str | None = None  # `from` in the file
    where: dict[str, str] = field(default_factory=dict)  # fields that a record must have
    file: str | None = None  # in the run folder; otherwise the logs
    skip: int | None = None  # values to leave out at the start
    reduce: Reduce | None = None
    better: Better | None = None


@dataclass(frozen=True)
class Tolerance:
    amount: float
    relative: bool

    def __str__(self) -> str:
        return f"{self.amount * 100:g}%" if self.relative else f"{self.amount:g}"


@dataclass(frozen=True)
class Table:
    """A CSV file's cells, as text."""

    source: str
    columns: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]
    lines: tuple[int, ...]  # where each row stands in the file


@dataclass(frozen=True)
class Expect:
    reference: Table | None = None
    key: tuple[str, ...] = ()  # the reference's columns that pick a row's runs
    tolerance: Tolerance = Tolerance(0.05, relative=True)
    tolerances: dict[str, Tolerance] = field(default_factory=dict)  # by metric
    direction: Literal["both", "better"] = "both"
    minimum: dict[str, float] = field(default_factory=dict)
    maximum: dict[str, float] = field(default_factory=dict)

    @property
    def checks_figures(self) -> bool:
        return bool(self.reference or self.minimum or self.maximum)
