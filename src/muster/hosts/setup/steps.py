"""The steps, in their order, and which of them a command means."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from muster.core.errors import InputError, suggest
from muster.core.prepare import AUTO, UNLIMITED, Prepare
from muster.transfer.files.listing import check_source

# Each after `ssh` has its key under `prepare:`. sysctl may raise the ceiling on open files.
STEPS = (
    "ssh",
    "hugepages",
    "governor",
    "sysctl",
    "memlock",
    "open_files",
    "compose",
    "sync",
    "images",
)
# What a step does when it is named and its key is left out.
_USUAL: dict[str, Any] = {
    "hugepages": AUTO,
    "governor": "performance",
    "memlock": UNLIMITED,
    "open_files": 1048576,
    "compose": True,
}


def choose(names: Sequence[str], prepare: Prepare) -> tuple[list[str], Prepare]:
    """The steps to run, and their settings. Raises InputError, before any host is touched."""
    named = [name.replace("-", "_") for name in names]
    for name in named:
        if name not in (*STEPS, "all"):
            raise InputError(f'there is no step "{name}". {suggest(name, STEPS)}')
        if name in _USUAL and not getattr(prepare, name):
            prepare = dataclasses.replace(prepare, **{name: _USUAL[name]})
        if name not in ("ssh", "all") and not getattr(prepare, name):
            raise InputError(f"the step {name} has nothing to do. Add `{name}` under `prepare:`.")
    declared = [step for step in STEPS if step == "ssh" or getattr(prepare, step)]
    steps = [step for step in declared if step in named or "all" in named or not named]
    if "sync" in steps:
        for folder in prepare.sync:
            check_source(Path(folder.src))
    return steps, prepare
