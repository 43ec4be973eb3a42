"""The keys `before` and `after`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

from muster.config.fields import Duration, Line, Many, Section, short_for
from muster.config.templates import Scope, render_shell, render_text
from muster.core.errors import InputError
from muster.core.steps import Place, Step


class StepSection(Section):
    run: Line
    on: Place = "first"
    once: bool = False
    activate: bool = True
    always: bool = False
    timeout: Duration | None = None
    inputs: Many[Line] = []


Steps = Many[Annotated[StepSection, short_for("run")]]


def build_steps(
    key: str, sections: Sequence[StepSection], scope: Scope, submitted: bool
) -> tuple[Step, ...]:
    """`key` is `before` or `after`. `submitted` says that the run goes into a batch job."""
    steps: list[Step] = []
    for number, section in enumerate(sections, start=1):
        if problem := _problem(key, section, steps, submitted):
            raise InputError(problem, section.run.where)
        steps.append(
            Step(
                render_shell(section.run, scope),
                section.on,
                section.once,
                section.activate,
                section.always,
                section.timeout,
                tuple(render_text(path, scope) for path in section.inputs),
                name=f"{key}-{number}",
                origin=section.run.where,
            )
        )
    return tuple(steps)


def steps_identity(steps: Sequence[Step]) -> list[list[object]]:
    """What a run's id knows of them: not their lines, nor whether they may be skipped."""
    return [[step.command, step.on, step.activate] for step in steps]


def _problem(key: str, step: StepSection, earlier: Sequence[Step], submitted: bool) -> str | None:
    if not step.run.strip():
        return "this step is empty. Give it a command."
    if step.always and key == "before":
        return "`always` is for the steps under `after`. Leave it out."
    if not submitted or step.on != "login":
        return None
    if key == "after":
        return (
            "a batch job ends with nobody on the login node, so no `after` step can run there. "
            "Use `on: controller`, which is the job's first node."
        )
    if any(other.on != "login" for other in earlier):
        return "steps with `on: login` run before the job is submitted. Put them first."
    return None
