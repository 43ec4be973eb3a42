"""`muster check`."""

from __future__ import annotations

import dataclasses
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from muster.cli.options import PATH, duration, host_options, json_option

if TYPE_CHECKING:
    from muster.cli.subjects import Target
    from muster.core.checks import Checks, Finding


def _names(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> list[str]:
    return [name for value in values for name in re.split(r"\s*,\s*", value.strip())]


_NAMES: dict[str, Any] = {"multiple": True, "callback": _names, "metavar": "CHECKS"}


@click.command("check", short_help="Find what would make a job fail, before it starts.")
@click.argument("file", type=PATH, required=False)
@click.option("--deep", is_flag=True, help="Also time and verify a matrix product and all-reduce.")
@click.option("--only", help="Do just these checks, as in 'gpu-*,disk'.", **_NAMES)
@click.option("--skip", help="Leave these checks out.", **_NAMES)
@click.option(
    "--timeout", callback=duration, metavar="TIME", help="For each probe.  [default: 20s]"
)
@click.option("--strict", is_flag=True, help="Exit with 1 for a warning too.")
@click.option("--junit", type=PATH, metavar="FILE", help="Also write the findings as JUnit XML.")
@host_options
@json_option
def command(
    file: Path | None,
    deep: bool,
    only: list[str],
    skip: list[str],
    timeout: float | None,
    strict: bool,
    junit: Path | None,
    as_json: bool,
    **where: Any,
) -> None:
    """Check the hosts' accelerators, fabric and settings, and the job's own environment.

    With an experiment FILE, it is that experiment's hosts, environment and container.

    \b
    Examples:
      muster check -w 'gpu[01-64]'
      muster check experiment.yaml --deep --junit check.xml

    Exit status: 0 no check failed, 1 one did or a host was not reached, 2 bad input.
    """
    from muster.cli.subjects import load_targets
    from muster.cli.views import findings as views
    from muster.results.outputs import check_output

    check_output(junit)
    targets = load_targets(file, where)
    choices = [_choose(target.loaded.cluster.checks, only, skip, timeout) for target in targets]
    findings: list[Finding] = []
    for target, checks in zip(targets, choices, strict=True):
        findings += _check(target, checks, deep or bool({"matmul", "all-reduce"} & {*only}))
    findings = list(dict.fromkeys(findings))
    views.show(findings, as_json)
    if junit:
        views.write_findings(junit, findings, strict)
    bad = ("fail", "warn") if strict else ("fail",)
    sys.exit(1 if any(finding.status in bad for finding in findings) else 0)


def _choose(checks: Checks, only: list[str], skip: list[str], timeout: float | None) -> Checks:
    from muster.config.checks import require_known

    for flag, patterns in (("--only", only), ("--skip", skip)):
        for pattern in patterns:
            require_known(pattern, checks.add, flag)
    # A check that is asked for by its name is done, though the file switches it off.
    kept = () if only and not any("*" in pattern for pattern in only) else checks.disable
    return dataclasses.replace(
        checks, only=tuple(only), disable=(*kept, *skip), timeout=timeout or checks.timeout
    )


def _check(target: Target, checks: Checks, deep: bool) -> list[Finding]:
    from muster.cli.hosts import note, on_fleet
    from muster.config.environment import active_environment
    from muster.config.prepare import build_prepare
    from muster.health.check import Checker, CheckTarget
    from muster.health.trial import Trials

    cluster = dataclasses.replace(target.loaded.cluster, checks=checks)
    trials = Trials(target.secrets, active_environment(), cluster.allocation is not None)
    subject = CheckTarget(target.runs, build_prepare(target.loaded.keys.prepare), trials, deep)
    return on_fleet(cluster, lambda fleet: Checker(fleet, subject, note).run())
