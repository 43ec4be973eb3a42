"""nccl-tests and rccl-tests, and Muster's own collectives benchmark, which prints the same."""

from __future__ import annotations

import re

from muster.results import cells
from muster.results.formats.base import Reader, collective_name
from muster.results.formats.ncclrows import ROW, Layout, continuation, without_debug

_STARTING = re.compile(r"Collective test starting: *(\S{1,200})")
_RANK = re.compile(r"Rank +\d+ (?:Group +\d+ )?(?:Pid +\d+ )?on +(\S+) device")
_FOOTER = re.compile(r"(Out of bounds values|Avg bus bandwidth) *: *(\S+)( +FAILED)?")
_FAILURE = re.compile(r"(?:Test (?:NCCL |CUDA |HIP |RCCL )?failure|Test timeout).{0,200}")
_RCCL = re.compile(r"rccl-tests|RCCL version|AMD Instinct|Radeon| maxBytes: ")
_STAGES = {"named": 0, "set up": 1, "header": 2, "rows": 3, "ended": 4}


class NcclTests(Reader):
    names = ("nccl-tests", "rccl-tests")
    markers = (
        "algbw ",
        " maxBytes ",
        " maxBytes: ",
        "Collective test starting",
        "Avg bus bandwidth",
    )

    def __init__(self) -> None:
        super().__init__()
        self._stage = "ended"
        self._layout: Layout | None = None
        self._hosts: set[str] = set()
        self._pieces: list[str] = []  # of a row that something has interrupted

    def line(self, line: str) -> None:
        if " NCCL INFO " in line and "  " not in line:
            return
        if "#" in line or " : " in line:
            self._comment(line)
        elif "Test " in line and (match := _FAILURE.search(line)):
            if self._stage != "ended" and self.sheet.section.status != "failed":
                self.sheet.section.status = "failed"
                self.sheet.problem(f"{self._name()} failed: {match[0].strip()}")
        elif "rccl-tests" in line:
            self.sheet.format = "rccl-tests"
        elif self._stage != "ended" or not self.sheet.sections:
            self._row(without_debug(line, self._hosts) if " NCCL " in line else line)

    def finish(self) -> None:
        if self._stage != "ended" and self.sheet.section.status != "failed":
            size = self.sheet.last.get("size_bytes")
            where = f"after {size:,.0f} bytes" if isinstance(size, float) else "before any row"
            self.cut_off(f"in the table of {self._name()}, {where}")
        self._stage = "ended"

    def _name(self) -> str:
        return str(self.sheet.section.about.get("collective", "the test"))

    def _reach(self, stage: str) -> None:
        """Going back to an earlier stage is the start of another run."""
        if _STAGES[stage] <= _STAGES[self._stage]:
            self.finish()
            self.sheet.begin()
            self._layout, self._pieces = None, []
        self._stage = stage

    def _comment(self, line: str) -> None:
        if _RCCL.search(line):
            self.sheet.format = "rccl-tests"
        if match := _STARTING.search(line):
            self._reach("named")
            program = match[1].rpartition("/")[2]
            self.sheet.section.about |= {"collective": collective_name(program), "program": program}
        elif " maxBytes" in line and " minBytes" in line:
            self._reach("set up")
        elif (match := _RANK.search(line)) and self._stage != "ended":
            about = self.sheet.section.about
            about["ranks"] = about.get("ranks", 0) + 1
            if len(self._hosts) < 100_000:
                self._hosts.add(match[1].partition(".")[0])
        elif layout := Layout.from_line(line):
            self._reach("header")
            self._layout = layout
            check = next((w for w in layout.words if w in ("#wrong", "error", "res")), None)
            self.sheet.section.about["check"] = check
        elif match := _FOOTER.search(line):
            self._footer(match[1], cells.leading_number(match[2]), bool(match[3]))
        elif self._stage != "ended":
            self._row(line)  # a launcher's prefix may hold a `#`

    def _footer(self, label: str, value: float | None, failed: bool) -> None:
        if value is None or self._stage == "ended":
            return
        if self._pieces:
            self.sheet.problem(f"the row for {self._pieces[0]} bytes cannot be read")
        if label.startswith("Avg"):
            self.sheet.add_figures({"avg_busbw_gb_s": value})
            self._stage = "ended"
            problem = "fell short of its own minimum bandwidth"
        else:
            self.sheet.add_figures({"out_of_bounds": value})
            failed, problem = failed or value != 0, "found wrong values (out of bounds)"
        if failed:
            self.sheet.section.status = "failed"
            self.sheet.problem(f"{self._name()} {problem}")

    def _row(self, line: str) -> None:
        if match := ROW.search(line):
            if self._pieces and self._layout:
                self.sheet.problem(f"the row for {self._pieces[0]} bytes cannot be read")
            self._pieces = [*match.groups(), *line[match.end() :].split()[:100]]
        elif self._pieces and (more := continuation(line)):
            self._pieces = (self._pieces + more)[:100]
        else:
            return
        if record := (self._layout or Layout.guess(self._pieces)).record(self._pieces):
            if self._stage != "rows":
                self._reach("rows")
            self._pieces = []
            name = self.sheet.section.about.get("collective")
            self.sheet.add({"collective": name, **record} if name else record)
        elif not self._layout:
            self._pieces = []
