"""The findings of `muster check`, as a table or JSON."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import click

from muster.api.checks import SEVERITY, CheckResult
from muster.cli.views.output import one_line, print_json, print_table
from muster.core.checks import Finding
from muster.core.hostlist import fold
from muster.core.text import count


def show(result: CheckResult, as_json: bool) -> None:
    if as_json:
        print_json(result.to_json())
        return
    findings = result.findings
    alike: dict[tuple[str, ...], list[Finding]] = {}
    # The worst last, where the eye is when the output ends.
    for finding in sorted(findings, key=lambda finding: SEVERITY.index(finding.status)):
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
