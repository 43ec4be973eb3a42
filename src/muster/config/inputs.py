"""The key `inputs`."""

from __future__ import annotations

from muster.config.fields import Line, Many, Section
from muster.config.templates import Scope, render_text
from muster.core.inputs import InputRules


class InputsSection(Section):
    add: Many[Line] = []
    ignore: Many[Line] = []


def build_inputs(section: InputsSection | None, scope: Scope) -> InputRules:
    section = section or InputsSection()
    add, ignore = (
        tuple(render_text(x, scope) for x in part) for part in (section.add, section.ignore)
    )
    return InputRules(add, ignore)
