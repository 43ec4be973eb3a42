"""The findings of `muster check`, as a table, JSON or JUnit XML."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import click

from muster.cli.views.output import one_line, print_json, print_table
from muster.core.checks import Finding
from muster.core.codec import to_plain
from muster.core.hostlist import fold
from muster.core.text import count
from muster.results.junit import Case, write_junit

_ORDER = ("ok", "skip", "warn", "fail")  # the worst last, where the eye is when the output ends


def show(findings: Sequence[Finding], as_json: bool) -> None:
    if as_json:
        print_json({"findings": [to_plain(finding) for finding in findings]})
        return
    alike: dict[tuple[str, ...], list[Finding]] = {}
    for finding in sorted(findings, key=lambda finding: _ORDER.index(finding.status)):
        detail = () if finding.status == "ok" else (finding.message, finding.fix)
        alike.setdefault((finding.status, finding.check, *detail), []).append(finding)
    rows = []
    for first, *others in alike.values():
        hosts = fold(dict.fromkeys(finding.host for finding in (first, *others)))
        example = f"{first.host}: " * any(other.message != first.message for other in others)
        rows.append([first.check, first.status, hosts, example + first.message])
        if first.fix:
            rows.append(["", "", "", f"Fix: {first.fix}"])
    if rows:
        print_table(["check", "status", "hosts", "finding"], rows)
    click.echo(one_line(_tally(findings)))


def write_findings(path: Path, findings: Sequence[Finding], strict: bool) -> None:
    """A case for each check on each host, with the worst of its findings as the outcome."""
    groups: dict[tuple[str, str], list[Finding]] = {}
    for finding in sorted(findings, key=lambda finding: -_ORDER.index(finding.status)):
        groups.setdefault((finding.host, finding.check), []).append(finding)
    cases = []
    for (host, check), (worst, *rest) in groups.items():
        lines = [worst.fix, *(f"{other.message}. {other.fix}" for other in rest)]
        failed = worst.status == "fail" or (strict and worst.status == "warn")
        message = "Warning: " * (worst.status == "warn") + worst.message
        outcome = "failure" if failed else "skipped" if worst.status == "skip" else "passed"
        cases.append(Case(check, host, outcome, message, "\n".join(lines)))  # type: ignore[arg-type]
    write_junit(path, "muster check", cases)


def _tally(findings: Sequence[Finding]) -> str:
    if not findings:
        return "None of these checks applies to these hosts."
    tally = Counter(finding.status for finding in findings)
    failing = dict.fromkeys(finding.host for finding in findings if finding.status == "fail")
    hosts = count(len({finding.host for finding in findings}), "host")
    where = f" (on {fold(failing)})" if failing else ""
    return (
        f"{hosts}: {count(tally['fail'], 'failure')}{where}, {count(tally['warn'], 'warning')}, "
        f"{tally['skip']:,} skipped, {tally['ok']:,} ok."
    )
