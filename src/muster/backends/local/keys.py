"""The `local:` key."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

from muster.backends.base import Choice, Key
from muster.config.fields import parsed_by, whole_number
from muster.core.cluster import Host


def _choose(counts: Sequence[int], exclude: str | None) -> Choice:
    return Choice([Host(f"local{n}", f"local{n}", local=True) for n in range(counts[0])])


KEY = Key(
    Annotated[int, parsed_by(lambda text: whole_number(text, most=1024))],
    _choose,
    {"local": "This many nodes, all on this machine, in place of `hosts`."},
)
