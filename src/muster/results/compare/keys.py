"""Which columns say what a row is about, and which hold its figures."""

from __future__ import annotations

import re
from collections.abc import Sequence

from muster.core.errors import InputError
from muster.core.measures import Table
from muster.results import names
from muster.results.cells import field_name
from muster.results.compare.sides import NO_FIGURE, Key, canonical, figure, key_of, label
from muster.results.tables import WARNINGS

_SETTING = re.compile(
    r"(?:^|_)(?:seq|seqlen|len|length|size|bytes|nodes?|gpus?|ranks?|batch|layers|heads|hidden"
    r"|tp|pp|cp|dp|degree|seed|threads|workers|id|index|b|n)(?:_|$)"
)
_MEASURED = re.compile(
    r"(?:^|_)(?:per_s|per_sec|per_second|tokens_s|samples_s|gb_s|mb_s|gbps|throughput|tput|mfu|hfu"
    r"|[tg]?flops?|(?:alg|bus)?bw|bandwidth|toks|tps|tgs|speed|speedup|acc|accuracy|efficiency"
    r"|loss|time|runtime|latency|ms|us|seconds|mem|memory|wrong|error|ppl|perplexity)(?:_|$)"
)
RECORD_FIELDS = ("collective", "size_bytes", "step")
_ADVICE = "Name the columns that tell rows apart with --key, or `key` in `expect`."


def infer_key(result: Table, reference: Table) -> list[str]:
    ours = ("repeat", "status", WARNINGS)
    shared = [c for c in result.columns if c in reference.columns and c not in ours]
    if result.params is not None and reference.params is not None:
        return [name for name in shared if name in result.swept or name in reference.swept]
    if (params := result.params if reference.params is None else reference.params) is not None:
        return [name for name in shared if name in params]
    both = result, reference
    key = [
        n for n in shared if is_setting(reference, n) or any(_is_text(table, n) for table in both)
    ]
    doubtful = [name for name in shared if name not in key and _could_be_key(both, name)]
    fixed = list(key)
    for name in doubtful:
        if any(duplicate(table, key) for table in both) and _tells_more(both, key, name):
            key.append(name)
    for name in doubtful if key != fixed else ():
        # It would pair the rows just as well, but otherwise.
        rival = [*fixed, name]
        if name not in key and not any(duplicate(table, rival) for table in both):
            pairs = [{key_of(row, [*key, name]) for row in table.dicts()} for table in both]
            if _keys(result, rival) == _keys(reference, rival) and pairs[0] != pairs[1]:
                raise InputError(f"the rows could match on {key[-1]} or on {name}. {_ADVICE}")
    return [name for name in shared if name in key]


def record_fields(reference: Table, key: Sequence[str]) -> list[str]:
    """The columns by which a reference is about a run's records, and not about whole runs."""
    if reference.params is not None:
        return []
    fields = [name for name in RECORD_FIELDS if name in reference.columns and name not in key]
    if fields[-1:] == ["step"] and not duplicate(reference, [*key, *fields[:-1]]):
        fields.pop()  # a single step is the run's last one
    return fields


def is_setting(table: Table, name: str) -> bool:
    """Whole numbers under a name such as `seq` or `gpus`."""
    named = _SETTING.search(field_name(name)) and "_per_" not in field_name(name)
    return bool(named) and not _is_measured(name) and _is_whole(table, name)


def figure_columns(table: Table, key: Sequence[str]) -> list[str]:
    """The columns with a number in them. One of text alone is a remark."""
    others = {*key, *(table.params or ()), "repeat", "status", WARNINGS}
    return [
        name
        for at, name in enumerate(table.columns)
        if name not in others and any(figure(row[at]) is not None for row in table.rows)
    ]


def measured_columns(result: Table, reference: Table, declared: Sequence[str]) -> list[str]:
    """The reference's columns that the result has, or will have, as figures."""
    ours = figure_columns(result, ())
    if result.params is None:
        ours = [name for name in ours if _is_measured(name)]
    else:
        ours += [name for name in (*declared, *names.COMMON) if name not in result.params]
    return [name for name in reference.columns if name in ours and name not in RECORD_FIELDS]


def require_numbers(table: Table, columns: Sequence[str]) -> None:
    for at, row in enumerate(table.dicts()):
        for name in columns:
            if name in row and figure(row[name]) is None and row[name].lower() not in NO_FIGURE:
                message = f'"{row[name]}" under {name} is not a number. Correct or empty it.'
                raise InputError(message, table.place(at))


def duplicate(table: Table, key: Sequence[str]) -> tuple[int, int] | None:
    """Two rows with one key. A `repeat` column makes them repeats."""
    seen: dict[Key, int] = {}
    for at, row in enumerate(table.dicts()):
        if (first := seen.setdefault(key_of(row, [*key, "repeat"]), at)) != at:
            return first, at
    return None


def require_distinct(table: Table, key: Sequence[str]) -> None:
    if (pair := duplicate(table, key)) is None:
        return
    first, second = (table.dicts()[at] for at in pair)
    which = f"this row and line {table.lines[pair[0]]}" if table.lines[pair[0]] else "two runs"
    message = f"{which} have the same key ({label(second, key)})."
    unused = (n for n in table.columns if n not in (*key, WARNINGS) and first[n] != second[n])
    if name := next((n for n in unused if n in table.swept or _is_text(table, n)), None):
        advice = (
            f"They differ in {name}: pick one with --where {name}={first[name]}, or give the "
            "other side that column, or its name with --rename. `expect` has both as keys."
        )
    else:
        advice = f"Remove one, or number them in a column `repeat`. {_ADVICE}"
    raise InputError(f"{message} {advice}", table.place(pair[1]))


def _is_measured(name: str) -> bool:
    return bool(_MEASURED.search(field_name(name)))


def _cells(table: Table, name: str) -> list[str]:
    at = table.columns.index(name)
    return [row[at] for row in table.rows if row[at].lower() not in NO_FIGURE]


def _is_whole(table: Table, name: str) -> bool:
    return all((figure(cell) or 0.0).is_integer() for cell in _cells(table, name))


def _is_text(table: Table, name: str) -> bool:
    """A slip of the pen among figures does not make them text."""
    numbers = [figure(cell) for cell in _cells(table, name)]
    found = [number for number in numbers if number is not None]
    figures = found and (_is_measured(name) or not all(map(float.is_integer, found)))
    return len(found) < len(numbers) and not figures


def _could_be_key(both: Sequence[Table], name: str) -> bool:
    numbers = [{canonical(cell) for cell in _cells(table, name)} for table in both]
    whole = all(_is_whole(table, name) for table in both)
    tuned = field_name(name) in ("lr", "learning_rate", "dropout", "weight_decay")
    overlap = 2 * len(numbers[0] & numbers[1]) >= min(map(len, numbers)) > 0
    return (whole or tuned) and overlap and not _is_measured(name)


def _keys(table: Table, key: Sequence[str]) -> set[Key]:
    return {key_of(row, key) for row in table.dicts()}


def _tells_more(both: Sequence[Table], key: Sequence[str], name: str) -> bool:
    return any(len(_keys(table, [*key, name])) > len(_keys(table, key)) for table in both)
