"""Gaudi's hccl_demo: a block for one size, or a table for a range of sizes."""

from __future__ import annotations

import re

from muster.results import cells
from muster.results.cells import Record
from muster.results.formats.base import Reader, collective_name

_HEADLINE = re.compile(r"\[BENCHMARK\] +hccl(\w{1,40})\(([^()]{0,300})\)")
_BANDWIDTH = re.compile(r"\[BENCHMARK\] +(NW |Algo )?Bandwidth *: *(\S{1,40}) ([GM])B/s")
_SETTING = re.compile(r"(\w+)=(\w+)")
_REPORT = re.compile(r"\bcollective=(\w{1,40})")
_ROW = re.compile(
    r"(?<![\w.-])(\d{1,20}) +(\d{1,20}) +([a-z]\w*) +(?:([a-z]\w*) +)?"
    r"(\d+\.\d+) +(\d+\.\d+) +(\d+\.\d+) *$"
)
_WIDTHS = {"float": 4, "fp32": 4, "bfloat16": 2, "bf16": 2, "half": 2, "float16": 2}


class HcclDemo(Reader):
    names = ("hccl-demo",)
    markers = ("[BENCHMARK] hccl", "src!=dst, collective=", "Welcome to HCCL demo")

    def __init__(self) -> None:
        super().__init__()
        self._block: Record | None = None
        self._table: str | None = None  # the collective, while in its table
        self._to_gb = 1.0
        self._started = False  # and it has not given a figure yet

    def line(self, line: str) -> None:
        if "[BENCHMARK]" in line:
            self._benchmark(line)
        elif "Welcome to HCCL demo" in line:
            self._started, self._table = True, None
        elif "dst, collective=" in line and (match := _REPORT.search(line)):
            self._begin(match[1])
            self._table, self._to_gb = collective_name(match[1]), 1.0
        elif "which is bad" in line:
            self.sheet.problem("hccl_demo found wrong values")
        elif "HCCL demo error" in line:
            self.sheet.section.status, self._started = "failed", False
            self.sheet.problem(line[line.index("HCCL demo error") :][:200].strip())
        elif self._table and "(MB/s)" in line:
            self._to_gb = 1e-3
        elif self._table and len(line) < 400 and (match := _ROW.search(line)):
            self._row(self._table, *match.groups())

    def finish(self) -> None:
        self._close()
        if self._started:
            self.sheet.begin()
            self.cut_off("before its results")
        elif self._table and not self.sheet.section.records:
            self.cut_off("before its first row")

    def _begin(self, name: str) -> None:
        self._close()
        self._started, self._table = False, None
        self.sheet.begin().about["collective"] = collective_name(name)

    def _benchmark(self, line: str) -> None:
        if match := _HEADLINE.search(line):
            self._begin(match[1])
            self._block = _settings(collective_name(match[1]), match[2])
        elif (match := _BANDWIDTH.search(line)) and self._block is not None:
            if (value := cells.leading_number(match[2])) is not None:
                name = "algbw_gb_s" if match[1] == "Algo " else "busbw_gb_s"
                self._block[name] = cells.scaled(value, 1 if match[3] == "G" else 1e-3)
            if match[1] != "NW ":
                self._close(whole=True)

    def _close(self, whole: bool = False) -> None:
        block, self._block = self._block, None
        if block and ("busbw_gb_s" in block or "algbw_gb_s" in block):
            self.sheet.add(block)
        if block and not whole:
            self.cut_off("before its bandwidths")

    def _row(self, name: str, size: str, count: str, kind: str, op: str | None, *rest: str) -> None:
        time, algorithm, network = map(float, rest)
        self.sheet.add(
            {
                "collective": name,
                "size_bytes": float(size),
                "count": float(count),
                "type": kind,
                **({"redop": op} if op else {}),
                "time_us": cells.scaled(time, 1000),
                "algbw_gb_s": cells.scaled(algorithm, self._to_gb),
                "busbw_gb_s": cells.scaled(network, self._to_gb),
            }
        )


def _settings(name: str, text: str) -> Record:
    record: Record = {"collective": name}
    ours = {"data_size": "size_bytes", "dataSize": "size_bytes", "dtype": "type"}
    for label, printed in _SETTING.findall(text):
        if (value := cells.cell(printed)) is not None:
            record[ours.get(label, label)] = value
    count, width = record.get("count"), _WIDTHS.get(str(record.get("type")))
    if isinstance(count, float) and width:  # older versions print no size
        record.setdefault("size_bytes", count * width)
    return record
