"""JUnit XML, as CI systems read it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from muster.core.text import printable
from muster.results.outputs import write_output

_NOT_XML = re.compile("[\ufffe\uffff]")


@dataclass(frozen=True)
class Case:
    name: str
    group: str = ""  # `classname`, by which CI systems fold cases; the suite's name by default
    outcome: Literal["passed", "failure", "error", "skipped"] = "passed"
    message: str = ""  # one line
    detail: str = ""
    seconds: float = 0.0
    warnings: Sequence[str] = ()


def write_junit(path: Path, suite: str, cases: Sequence[Case]) -> None:
    from xml.etree import ElementTree

    def add(parent: ElementTree.Element, tag: str, **attributes: object) -> ElementTree.Element:
        return ElementTree.SubElement(parent, tag, {k: _xml(v) for k, v in attributes.items()})

    tally = Counter(case.outcome for case in cases)
    totals = {
        "name": _xml(suite),
        "tests": str(len(cases)),
        "failures": str(tally["failure"]),
        "errors": str(tally["error"]),
        "time": f"{sum(case.seconds for case in cases):.3f}",
    }
    root = ElementTree.Element("testsuites", totals)
    parent = add(root, "testsuite", **totals, skipped=tally["skipped"])
    for case in cases:
        group, time = case.group or suite, f"{case.seconds:.3f}"
        element = add(parent, "testcase", name=case.name, classname=group, time=time)
        text = _xml(f"{case.message}\n{case.detail}".strip())
        if case.outcome != "passed":
            add(element, case.outcome, message=case.message).text = text
        said = [text] if text and case.outcome == "passed" else []
        if said := said + [_xml(f"Warning: {warning}") for warning in case.warnings]:
            add(element, "system-out").text = "\n".join(said)
    ElementTree.indent(root)
    body = ElementTree.tostring(root, encoding="unicode")
    write_output(path, f'<?xml version="1.0" encoding="UTF-8"?>\n{body}\n')


def _xml(value: object) -> str:
    """XML has no way to write most control characters, not even escaped."""
    return _NOT_XML.sub("\ufffd", printable(str(value)))
