"""The `metrics` and `expect` keys."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from muster.core.errors import InputError, suggest
from muster.core.measures import Better, Expect, Metric, Reduce, Table, Tolerance
from muster.results.csvfile import read_table
from muster.results.verdict import check_reference
from muster.spec import fields
from muster.spec.fields import CountOrZero, Line, Many, Number, Section, parsed_by
from muster.spec.values import Text

_EVERY_METRIC = "*"


def _pattern(text: Text) -> str:
    try:
        groups = re.compile(text).groups
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"not a regular expression: {error}. Escape what is literal.") from None
    if groups != 1 and "(?P<value>" not in text:
        raise ValueError(
            f"the pattern has {groups} groups, and needs one around the number, as in "
            r"'score=(\S+)'. Write other groups as (?:...), or name the number's (?P<value>...)."
        )
    return str(text)


def _inside_run_folder(text: Text) -> str:
    if not text or text.startswith(("/", "~")) or ".." in PurePosixPath(text).parts:
        raise ValueError(f'"{text}" must be a path inside the run folder, such as "*.json".')
    if "{{" in text:
        raise ValueError(f'"{text}" starts at the run folder, and takes no placeholder. Use *.')
    return str(text)


RunFile = Annotated[str, parsed_by(_inside_run_folder)]


class MetricKeys(Section):
    pattern: Annotated[str, parsed_by(_pattern)] | None = None
    source: Line | None = Field(None, alias="from")
    where: dict[str, Line] = {}
    file: RunFile | None = None
    skip: CountOrZero | None = None
    reduce: Reduce | None = None
    better: Better | None = None


def _short_form(key: str) -> BeforeValidator:
    return BeforeValidator(lambda tree: {tree.part(key): tree} if isinstance(tree, Text) else tree)


Metrics = dict[Line, Annotated[MetricKeys, _short_form("pattern")]]
Tolerances = Annotated[
    dict[str, Annotated[Tolerance, parsed_by(fields.tolerance)]], _short_form(_EVERY_METRIC)
]


class ExpectKeys(Section):
    reference: Line | None = None
    tolerance: Tolerances = {}
    min: dict[str, Number] = {}
    max: dict[str, Number] = {}
    direction: Literal["both", "better"] = "both"
    key: Many[Line] = []
    rename: dict[Line, Line] = {}


ExpectSection = Annotated[ExpectKeys, _short_form("reference")]


def build_metrics(metrics: Metrics) -> tuple[Metric, ...]:
    built = []
    for name, keys in metrics.items():
        if keys.pattern and (keys.source or keys.where):
            message = f'the metric "{name}" has a `pattern`, so it takes no `from` or `where`.'
            raise InputError(message, name.where)
        if not name.strip() or (keys.pattern is None and not keys.model_fields_set):
            raise InputError("a metric needs a name, and a `pattern` or `from`.", name.where)
        built.append(
            Metric(
                name=str(name),
                pattern=keys.pattern,
                source=None if keys.pattern else str(keys.source or name),
                where={str(field): str(value) for field, value in keys.where.items()},
                file=keys.file,
                skip=keys.skip,
                reduce=keys.reduce,
                better=keys.better,
            )
        )
    return tuple(built)


def build_expect(keys: ExpectKeys, params: Collection[str], where: str) -> Expect:
    """`params` are the names by which a reference's row may pick its runs."""
    if not (keys.reference or keys.min or keys.max):
        raise InputError("`expect` checks nothing. Give it a `reference`, `min` or `max`.", where)
    tolerances: dict[str, Any] = {str(name): value for name, value in keys.tolerance.items()}
    overall = tolerances.pop(_EVERY_METRIC, None) or tolerances.pop("default", Expect.tolerance)
    table = None
    key: tuple[str, ...] = ()
    if keys.reference:
        table = read_table(keys.reference.local_path(), keys.reference.where)
        table = _renamed(table, keys.rename, params)
        key = check_reference(table, _key_columns(table, keys.key, params))
        for name in tolerances:
            if name.lower() not in map(str.lower, table.columns):
                message = f'the reference has no column "{name}" for that tolerance.'
                raise InputError(f"{message} {suggest(name, table.columns)}", where)
    return Expect(
        reference=table,
        key=key,
        tolerance=overall,
        tolerances=tolerances,
        direction=keys.direction,
        minimum={str(name): value for name, value in keys.min.items()},
        maximum={str(name): value for name, value in keys.max.items()},
    )


def _renamed(table: Table, rename: dict[Text, Text], params: Collection[str]) -> Table:
    """The table with its columns under our names, whatever their letter case."""
    for old in rename:
        if old not in table.columns:
            message = f'the reference has no column "{old}". {suggest(old, table.columns)}'
            raise InputError(message, old.where)
    theirs = {str(old): str(new) for old, new in rename.items()}
    ours = {name.lower(): name for name in params}
    columns = [theirs.get(column, column) for column in table.columns]
    columns = [name if name in params else ours.get(name.lower(), name) for name in columns]
    return Table(table.source, tuple(columns), table.rows, table.lines)


def _key_columns(table: Table, named: list[Text], params: Collection[str]) -> list[str]:
    for name in named:
        for choices, what in ((table.columns, "the reference"), (params, "the experiment")):
            if name not in choices:
                raise InputError(f'{what} has no "{name}". {suggest(name, choices)}', name.where)
    return [str(name) for name in named] or [name for name in table.columns if name in params]
