"""The keys `before` and `after`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator

from muster.core.errors import InputError
from muster.core.steps import Place, Step
from muster.spec.fields import Line, Many, Section
from muster.spec.templates import Scope, render_shell
from muster.spec.values import Text


class StepSection(Section):
    run: Line
    on: Place = "first"
    once: bool = False
    activate: bool = True


def _long_form(value: Any) -> Any:
    return {value.part("run"): value} if isinstance(value, Text) else value


Steps = Many[Annotated[StepSection, BeforeValidator(_long_form)]]


def build_steps(sections: Sequence[StepSection], scope: Scope) -> tuple[Step, ...]:
    steps = []
    for section in sections:
        if not section.run.strip():
            raise InputError("this step is empty. Give it a command.", section.run.where)
        command = render_shell(section.run, scope)
        steps.append(Step(command, section.on, section.once, section.activate, section.run.where))
    return tuple(steps)


def steps_identity(steps: Sequence[Step]) -> list[list[object]]:
    """What a run's id knows of them: not their lines, nor whether they may be skipped."""
    return [[step.command, step.on, step.activate] for step in steps]
