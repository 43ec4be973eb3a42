"""`muster compare`'s work on two paths, and saving a result as a reference."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from muster.core.errors import InputError
from muster.core.measures import Expect, Table
from muster.results.compare import keys, shapes
from muster.results.compare.align import Matching, align
from muster.results.compare.checks import Comparison, against_bounds, against_reference
from muster.results.compare.sides import label, read_side, records_table
from muster.results.csvfile import csv_line
from muster.results.folder import read_folder
from muster.results.outputs import write_output
from muster.results.verdict import with_directions


def compare_paths(
    result: Path, reference: Path | None, expect: Expect, matching: Matching
) -> tuple[Comparison, Expect]:
    """The checks, and `expect` with what was inferred."""
    ours, done = read_side(result, "result"), Comparison()
    if reference is None:
        ours = shapes.filtered(shapes.spread_metrics(ours), matching.where)
        bounded = [shapes.column(ours, name) for name in (*expect.minimum, *expect.maximum)]
        key = [shapes.column(ours, name) for name in matching.key] or keys.infer_key(ours, ours)
        expect = replace(expect, key=tuple(name for name in key if name not in bounded))
        keys.require_distinct(ours, [*expect.key, *ours.swept] if bounded else ours.columns)
    else:
        theirs = read_side(reference, "reference")
        ours, expect = align(ours, theirs, expect, matching, with_records=result.is_dir())
        theirs, rows = expect.reference or theirs, ours
        if result.is_dir():
            folder = read_folder(result)
            expect = with_directions(expect, folder.manifest)
            if expect.by_record:
                rows = records_table(folder.store, folder.manifest, folder.records, expect)
                rows = shapes.filtered(rows, expect.where)
        done = against_reference(rows, theirs, expect)
        if not done.matched:
            raise _nothing_matches(ours, theirs, expect)
    done.checks += against_bounds(ours, expect)
    return done, expect


def save_reference(result: Path, target: Path, metrics: Sequence[str] = ()) -> int:
    """Every repeat is kept, so that a later comparison knows the noise. Returns the rows."""
    table = read_side(result, "result")
    columns, rows = list(table.columns), table.dicts()
    wanted = [shapes.column(table, name) for name in metrics]
    if table.params is None and wanted:
        others = set(keys.figure_columns(table, keys.infer_key(table, table))) - set(wanted)
        columns = [name for name in columns if name not in others]
    elif table.params is not None:
        figures = wanted or keys.figure_columns(table, ())
        if not figures or not any(row["status"] == "ok" for row in rows):
            raise InputError(f"no run in {result} ended well with a figure, so nothing is saved.")
        columns = ["repeat", *table.swept, "status", *figures]
    lines = [columns, *([row[name] for name in columns] for row in rows)]
    write_output(target, "".join(map(csv_line, lines)))
    return len(rows)


def _nothing_matches(result: Table, reference: Table, expect: Expect) -> InputError:
    ours, theirs = (label(table.dicts()[0], expect.key) for table in (result, reference))
    return InputError(
        f"no row of {result.source} matches one of {reference.source}. Their first rows are "
        f"({ours}) and ({theirs}). Check the files, or name the key columns with --key."
    )
