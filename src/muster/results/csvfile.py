"""CSV as people save it, and CSV that is safe to open in a spreadsheet."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from muster.core.errors import InputError
from muster.core.files import replacing
from muster.core.manifest import param_text
from muster.core.measures import Table
from muster.core.text import UNREADABLE, read_text

_NUMBER = re.compile(
    r"[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|nan|inf(?:inity)?)", re.I
)
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}(?:,[0-9]{3})+(?:\.[0-9]+)?")
_DECIMAL_COMMA = re.compile(
    r"[-+]?(?:[0-9]+|[1-9][0-9]{0,2}(?:\.[0-9]{3})+),[0-9]+(?:e[-+]?[0-9]+)?", re.I
)
_SPACED = re.compile(r"\A[-+]?[1-9][0-9]{0,2}(?:[ \xa0\u202f'\u2019][0-9]{3})+(?:[.,][0-9]+)?\Z")
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')
_FORMULA = re.compile(r"'*(?:\s*[-+=@]|[\t\r])")


def to_number(text: str) -> float | None:
    return float(text) if _NUMBER.fullmatch(text.strip()) else None


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with replacing(path) as file:
        file.writelines(map(csv_line, [columns, *rows]))


def csv_line(values: Iterable[Any]) -> str:
    return (",".join(map(csv_cell, values)) or '""') + "\r\n"


def csv_cell(value: Any) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return repr(value).removesuffix(".0")
    text = "" if value is None else param_text(value)
    # A spreadsheet would run it as a formula. `read_table` takes the apostrophe off again.
    if _FORMULA.match(text) and to_number(text) is None:
        text = "'" + text
    # Where lists are parted by semicolons, one of those would start a cell, and so a formula.
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def read_table(path: Path, where: str = "", what: str = "reference") -> Table:
    """Read a CSV file, whatever its separator, with its numbers in plain form."""
    text = read_text(path, what, where)
    text = re.sub(r"\Asep=.(?=\n)", "", text)  # Excel's hint
    readings = {separator: _rows(text, separator, path) for separator in ",;\t"}
    separator = max(readings, key=lambda s: _evenness(readings[s]))
    rows = _without_title(readings[separator])
    if len(rows) < 2:
        raise InputError(f"the {what} {path} needs a header and at least one row.", where)
    (first, header), body = rows[0], rows[1:]
    for line, cells in body:
        if any(cells[len(header) :]):
            message = f"this row has more cells than the header's {len(header)}. Check its commas."
            raise InputError(message, f"{path}:{line}")
    # A column with no name is a row number, or empty.
    kept = [index for index, name in enumerate(header) if name]
    columns = tuple(header[index] for index in kept)
    if repeated := [name for name, times in Counter(columns).items() if times > 1]:
        raise InputError(f'two columns are called "{repeated[0]}". Rename one.', f"{path}:{first}")
    table = [[cells[i] if i < len(cells) else "" for i in kept] for _, cells in body]
    lines = tuple(line for line, _ in body)
    return Table(str(path), columns, _plain_numbers(table, separator, path, lines), lines)


def _rows(text: str, separator: str, path: Path) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [_unguard(cell.strip()) for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"not valid CSV: {error}.", f"{path}:{reader.line_num}") from None
    rows = [row for row in rows if any(row[1])]
    # A line that starts with # is a comment, unless it has the table's shape, as `#gpus,loss` has.
    shape = Counter(len(cells) for _, cells in rows if not cells[0].startswith("#")).most_common(1)
    return [
        (line, cells)
        for line, cells in rows
        if not cells[0].startswith("#")
        or (not re.match(r"#+(\s|$)", cells[0]) and shape and len(cells) == shape[0][0] > 1)
    ]


def _without_title(rows: list[tuple[int, list[str]]]) -> list[tuple[int, list[str]]]:
    """A title fills fewer cells than the header below it, which is as wide as the table."""
    widths = Counter(max(at for at, cell in enumerate(cells) if cell) for _, cells in rows)
    usual = max(widths, key=lambda last: (widths[last], last), default=0)
    for place, (_, cells) in enumerate(rows[:-1]):
        if any(cells[usual:]) and (_filled(cells) > 1 or not usual):
            one_cell = all(_filled(above) == 1 for _, above in rows[:place])
            words = cells[:1] if one_cell else cells
            return rows[place:] if all(to_number(word) is None for word in words) else rows
    return rows


def _unguard(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _evenness(rows: list[tuple[int, list[str]]]) -> tuple[int, int]:
    """The right separator gives most rows the same number of cells, and more than one."""
    widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
    return max(((times, width) for width, times in widths.items()), default=(0, 0))


def _closed_up(number: re.Match[str]) -> str:
    return re.sub(r"[^-+0-9.,]", "", number[0])


def _grouped_by_points(table: list[list[str]], path: Path, lines: Sequence[int]) -> bool:
    """A file with semicolons may write 4.096 for 4096, and have no decimal comma to show it."""
    cells = [(cell, line) for row, line in zip(table, lines, strict=True) for cell in row]
    dotted = [(c, line) for c, line in cells if "." in c and _NUMBER.fullmatch(c.replace(".", ""))]
    if not dotted or not all(_GROUPED.fullmatch(cell.replace(".", ",")) for cell, _ in dotted):
        return False
    if any(cell.count(".") > 1 for cell, _ in dotted):
        return True
    if any(len(cell) > 3 and cell.isdigit() for cell, _ in cells):
        return False
    cell, line = dotted[0]
    message = f'"{cell}" could be {cell.replace(".", "")} or {cell.replace(".", ",")}.'
    raise InputError(f"{message} Drop the point, or add a decimal.", f"{path}:{line}")


def _plain_numbers(
    table: list[list[str]], separator: str, path: Path, lines: Sequence[int]
) -> tuple[tuple[str, ...], ...]:
    """`1,048,576` and `2,5` as 1048576 and 2.5. The rest of the file decides what `1,234` is."""
    table = [
        [_SPACED.sub(_closed_up, cell.replace("\u2212", "-")) for cell in row] for row in table
    ]
    cells = [cell for row in table for cell in row]
    commas = any(_DECIMAL_COMMA.fullmatch(c) and not _GROUPED.fullmatch(c) for c in cells)
    points = any(_GROUPED.fullmatch(c) and not _DECIMAL_COMMA.fullmatch(c) for c in cells)
    if separator == ";" and not commas and not points:
        commas = _grouped_by_points(table, path, lines)
    points = points or (not commas and any("." in c and _NUMBER.fullmatch(c) for c in cells))

    def plain(cell: str, line: int) -> str:
        if UNREADABLE in cell and re.fullmatch(r"(?=.*\d)[-+\d.,% \ufffd]+", cell):
            message = f'"{cell}" has a character that cannot be read. Save the file as UTF-8.'
            raise InputError(message, f"{path}:{line}")
        grouped, decimal = _GROUPED.fullmatch(cell), _DECIMAL_COMMA.fullmatch(cell)
        if grouped and decimal and commas == points:
            raise InputError(
                f'"{cell}" could be {cell.replace(",", "")} or {cell.replace(",", ".")}. '
                "Write it in one of those ways.",
                f"{path}:{line}",
            )
        if decimal and commas and not (points and separator == ","):
            return cell.replace(".", "").replace(",", ".")
        if commas and not points and _GROUPED.fullmatch(cell.replace(".", ",")) and "," not in cell:
            return cell.replace(".", "")
        return cell.replace(",", "") if grouped else cell

    return tuple(tuple(plain(c, line) for c in row) for row, line in zip(table, lines, strict=True))
