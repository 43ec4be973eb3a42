"""The cluster file's `checks`."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Sequence
from typing import Annotated, Literal

from muster.config.fields import Duration, Line, Many, Section, parsed_by
from muster.config.values import Text
from muster.core import plugins
from muster.core.checks import BUILT_IN, Checks, SiteCheck
from muster.core.errors import InputError, suggest


def _name(text: Text) -> Text:
    if not re.fullmatch(r"\w[\w.-]*", text):
        raise ValueError(f'"{text}" cannot name a check. Use letters, digits, - and _.')
    return text


class SiteCheckKeys(Section):
    name: Annotated[Text, parsed_by(_name)]
    run: Line
    fix: Line | None = None
    severity: Literal["warn", "fail"] = "fail"
    quick: bool = False
    timeout: Duration | None = None


class ChecksKeys(Section):
    disable: Many[Line] = []
    add: Many[SiteCheckKeys] = []
    timeout: Duration = Checks.timeout


def build_checks(keys: ChecksKeys | None) -> Checks:
    if keys is None:
        return Checks()
    added: list[SiteCheck] = []
    for item in keys.add:
        if item.name in (*BUILT_IN, *(check.name for check in added)):
            message = f'there is a check named "{item.name}" already. Choose another name.'
            raise InputError(message, item.name.where)
        texts = str(item.name), str(item.run), str(item.fix or "")
        severity: Literal["warn", "fail"] = "warn" if item.severity == "warn" else "fail"
        added.append(SiteCheck(*texts, severity, item.quick, item.timeout))
    for pattern in keys.disable:
        require_known(pattern, added, pattern.where)
    return Checks(tuple(map(str, keys.disable)), tuple(added), keys.timeout)


def require_known(pattern: str, added: Sequence[SiteCheck], where: str) -> None:
    """Raises InputError unless `pattern` matches the name of some check."""
    names = [*BUILT_IN, *(check.name for check in added)]
    if not fnmatch.filter(names, pattern):
        names += (point.name for point in plugins.find(plugins.CHECKS))
    if not fnmatch.filter(names, pattern):
        raise InputError(f'there is no check "{pattern}". {suggest(pattern, names)}', where)
