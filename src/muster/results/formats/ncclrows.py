"""The rows of nccl-tests' table, read by its header."""

from __future__ import annotations

import re
from collections.abc import Collection

from muster.results import cells
from muster.results.cells import Record

ROW = re.compile(
    r"(?<![\w.-])(\d{1,20})[ \t]+(\d{1,20})[ \t]+((?:u?int|b?float|half|double|u?char|b?fp?\d)\w*)"
)
_HEADER = re.compile(r"\b(?:size[ \t]+count|bytes[ \t]+N)[ \t]+type[ \t](.*)")
_DEBUG = re.compile(r":\d+:\d+ \[\d+\] ")  # after the host's name, in a line of NCCL's own
_FIGURE = re.compile(r"-?\d+(?:\.\d+)?(?:e[-+]\d+)?\*?|N/A|-?nan|-?inf")
_NAMES = {
    **dict.fromkeys(("time", "cputime"), "time_us"),
    **dict.fromkeys(("res", "delta"), "error"),
    "op": "redop",
    "algbw": "algbw_gb_s",
    "busbw": "busbw_gb_s",
}


class Layout:
    """The columns after size, count and type. They differ by version and by collective."""

    def __init__(self, header: str, milliseconds: bool = False) -> None:
        self.words = header.split()[:100]
        names = [_NAMES.get(word) or cells.field_name(word) for word in self.words]
        first = names.index("time_us") if "time_us" in names else 0
        self._lead, self._body = names[:first], list[str]()
        for name in names[first:]:
            self._body.append(f"inplace_{name}" if name in self._body else name)
        # Later columns, such as RCCL's algorithm and a time stamp, may be blank.
        measured = [n for n in self._body if n.endswith(("time_us", "_gb_s", "wrong", "error"))]
        self._needed = self._body.index(measured[-1]) + 1 if measured else 1
        self._milliseconds = milliseconds

    @classmethod
    def from_line(cls, line: str) -> Layout | None:
        match = _HEADER.search(line) if "algbw" in line else None
        return cls(match[1], match[0].startswith("bytes")) if match else None

    @classmethod
    def guess(cls, words: list[str]) -> Layout:
        """For rows whose header is lost: today's has a root, and the one before had none."""
        figures = sum(bool(_FIGURE.fullmatch(word)) for word in words[3:])
        root, check = ("root", "#wrong") if figures > 8 else ("", "error")
        return cls(f"redop {root}" + f" time algbw busbw {check}" * 2)

    def record(self, words: list[str]) -> Record | None:
        """None while the row is not whole."""
        record: Record = {"size_bytes": float(words[0]), "count": float(words[1]), "type": words[2]}
        rest = words[3:]
        for name in self._lead:
            if name == "redop" and rest and _FIGURE.fullmatch(rest[0]):
                continue  # left blank
            if name == "root" and rest and "." in rest[0]:
                continue
            if rest and (value := cells.cell(word := rest.pop(0))) != "":
                record[name] = word if value is None else value
        if len(rest) < self._needed or not all(map(_FIGURE.fullmatch, rest[: self._needed])):
            return None
        for at, (name, word) in enumerate(zip(self._body, rest, strict=False)):
            text = " ".join(rest[at : at + 2]) if name == "timestamp" else word.rstrip("*")
            if (value := cells.cell(text)) is not None:
                in_ms = self._milliseconds and name.endswith("time_us")
                record[name] = cells.scaled(float(value), 1000) if in_ms else value
        return record


def without_debug(line: str, hosts: Collection[str]) -> str:
    """A row is printed in three pieces, and a line of NCCL's may start right after any of them."""
    if not (match := _DEBUG.search(line)):
        return line
    before, space, glued = line[: match.start()].rpartition(" ")
    for at in range(min(len(glued), 20)):
        if glued[at:] in hosts or glued[at:].partition(".")[0] in hosts:
            return before + space + glued[:at]
    piece = re.match(r"-?\d[\d.]*(?:e-\d\d)?|N/A|sum|none|float", glued)
    return before + space + (piece[0] if piece else "")


def continuation(line: str) -> list[str]:
    """The figures that end `line`, if they can be the rest of a row."""
    figures = []
    for word in reversed(line.split()[-40:]):
        if not _FIGURE.fullmatch(word):
            break
        figures.append(word)
    return figures[::-1] if len(figures) >= 4 else []
