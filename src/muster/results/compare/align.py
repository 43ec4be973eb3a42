"""From two tables and the user's wishes to a comparison that cannot be misread."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from muster.core.errors import InputError, suggest
from muster.core.measures import EVERY_METRIC, Expect, Table
from muster.core.text import UNREADABLE
from muster.results.cells import field_name
from muster.results.compare import keys, shapes
from muster.results.compare.shapes import Wide
from muster.results.compare.sides import find
from muster.results.names import COMMON


@dataclass(frozen=True)
class Matching:
    key: Sequence[str] = ()
    rename: Mapping[str, str] = field(default_factory=dict)  # the reference's name to the result's
    where: Mapping[str, str] = field(default_factory=dict)
    wide: Wide | None = None


def align(
    result: Table,
    reference: Table,
    expect: Expect,
    matching: Matching,
    with_records: bool = False,
    declared: Sequence[str] = (),
) -> tuple[Table, Expect]:
    """The result in its new shape, and `expect` with the reference in that shape and its key.

    `with_records` says that the result's steps or sizes can be had too. Runs that are yet to start
    have no figures, and `declared` names those that they will have.
    """
    asked = [*declared, *matching.key, *matching.rename, *matching.where, *matching.where.values()]
    _refuse_unreadable(result, reference, asked)
    _refuse_unreadable(reference, result, asked)
    result, reference = _same_shape(result, reference, matching, declared)
    # Or a column of `130 ± 2` would count as a remark, and pass without being compared.
    measured = keys.measured_columns(result, reference, declared)
    measured = [n for n in measured if not find(n, matching.key)]
    keys.require_numbers(reference, [n for n in measured if find(n, expect.metrics or measured)])
    if matching.key:
        key = [shapes.column(reference, matching.rename.get(n, n)) for n in matching.key]
    else:
        key = keys.infer_key(result, reference)
    fields = []
    if with_records:
        key += [] if matching.key else keys.record_fields(reference, key)
        fields = [name for name in key if name in keys.RECORD_FIELDS]
        fields = [name for name in fields if name not in (result.params or ())]
    for name in key:
        if name not in fields:
            shapes.column(result, name)
    keys.require_distinct(reference, key)
    # Each point of a sweep may be held against one row, as when every layout must give one loss.
    keys.require_distinct(result, [*key, *result.swept])

    figures = keys.figure_columns(reference, key)
    if expect.metrics:
        figures = [_among(name, figures, reference) for name in expect.metrics]
    else:
        figures = [name for name in figures if name not in (result.params or ())]
    # A setting that only the reference has is a remark. A run may yet give a figure of that name.
    known = [*result.columns, *declared, *expect.metrics]
    optional = [n for n in figures if not find(n, known) and keys.is_setting(reference, n)]
    if not figures:
        raise InputError("there is no column of figures to compare. Add one.", reference.source)
    for table in (reference, result):
        keys.require_numbers(table, [name for name in figures if name not in optional])
    return result, replace(
        expect,
        reference=reference,
        key=tuple(key),
        metrics=tuple(figures),
        optional=tuple(optional),
        by_record=bool(fields),
        where=dict(matching.where),
        tolerances={_among(n, figures, reference): v for n, v in expect.tolerances.items()},
        better={
            name if name == EVERY_METRIC else _among(name, figures, reference): way
            for name, way in expect.better.items()
        },
    )


def _refuse_unreadable(table: Table, other: Table, asked: Sequence[str]) -> None:
    """In a file that is not UTF-8, a letter such as é is lost. That is harmless in a remark, but
    a name or a key would no longer match its namesake."""
    lost = {field_name(text): text for text in _texts(table) if UNREADABLE in text}
    for text in (*_texts(other), *asked) if lost else ():
        damaged = lost.get(field_name(re.sub(r"[^\0-\x7f]", UNREADABLE, text)))
        if damaged and UNREADABLE not in text:
            message = f'"{damaged}" cannot be read, and may be "{text}". Save the file as UTF-8.'
            raise InputError(message, table.source)


def _texts(table: Table) -> Iterator[str]:
    return itertools.chain(table.columns, *table.rows)


def _same_shape(
    result: Table, reference: Table, matching: Matching, declared: Sequence[str]
) -> tuple[Table, Table]:
    result, reference = shapes.spread_metrics(result), shapes.spread_metrics(reference)
    for name in matching.where:
        if not find(name, [*result.columns, *matching.rename.values()]):
            shapes.column(reference, name)
    names = {shapes.column(reference, old): new for old, new in matching.rename.items()}
    reference = shapes.renamed(shapes.filtered(reference, matching.where), names)
    reference = shapes.named_like(reference, result)

    def metrics(table: Table) -> list[str]:
        return [n for n in keys.figure_columns(table, ()) if not keys.is_setting(table, n)]

    # Unless told, a table counts as wide only if none of its figures has a namesake.
    ours = [*metrics(result), *declared]
    known = ours if result.params is None else [*ours, *COMMON]
    if matching.wide or not any(find(name, known) for name in metrics(reference)):
        if longer := shapes.lengthened(reference, result, matching.wide, ours):
            reference = longer
        elif result.params is None and (
            longer := shapes.lengthened(result, reference, matching.wide, metrics(reference))
        ):
            result = longer
        elif matching.wide:
            raise InputError(
                "`wide` fits neither table. It needs a parameter of one whose values are columns "
                f"of the other. The columns here are: {', '.join(reference.columns)}.",
                reference.source,
            )
    return shapes.filtered(result, matching.where), shapes.filtered(reference, matching.where)


def _among(name: str, figures: Collection[str], reference: Table) -> str:
    if (found := find(name, figures)) is None:
        message = f'no figure "{name}" is compared. {suggest(name, figures)}'
        raise InputError(message, reference.source)
    return found
