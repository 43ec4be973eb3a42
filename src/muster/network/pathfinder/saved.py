"""Reading the JSON files that `muster net path` writes."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from muster.core.errors import InputError
from muster.core.order import HostOrder

FORMAT = 1


def parse(text: str, path: Path, where: str = "") -> dict[str, Any]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        message = f"{path} is not the JSON that `muster net path` writes ({error})."
        raise InputError(message, where) from None
    if not isinstance(document, dict) or "ring" not in document:
        raise InputError(f"{path} was not written by `muster net path`: it has no ring.", where)
    with checked(path, where):
        if figure(document.get("format", FORMAT)) > FORMAT:
            message = f"a newer Muster wrote {path} (format {document['format']}). Upgrade Muster."
            raise InputError(message, where)
    return document


@contextlib.contextmanager
def checked(path: Path, where: str = "") -> Iterator[None]:
    """Around the reading of a document's fields, which someone may have edited."""
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        message = f"{path} is damaged: {problem}. Measure again with `muster net path --fresh`."
        raise InputError(message, where) from None


def names(value: Any) -> tuple[str, ...]:
    if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
        raise TypeError("a list of hosts is not a list of names")
    if len(set(value)) < len(value):
        raise ValueError(f"{next(n for n in value if value.count(n) > 1)} is listed twice")
    return tuple(value)


def figure(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise ValueError(f"{value!r} is not a number of 0 or more")
    return float(value)


def host_order(document: dict[str, Any], path: Path, where: str) -> HostOrder:
    """Only `ring` is required, so that an order can also be written by hand."""
    if "devices" in document:
        raise InputError(f"{path} holds the devices of one host, and no order of hosts.", where)
    if document.get("finished") is False:
        message = f"the measurement in {path} is unfinished. Run `muster net path` again to end it."
        raise InputError(message, where)
    with checked(path, where):
        ring = names(document["ring"])
        chosen = set(ring)
        fine = figure(document["slow_below_gb_s"]) if "slow_below_gb_s" in document else math.inf
        rates: dict[str, dict[str, float]] = {}
        for link in document.get("links", []):
            one, other = sorted(names([link["from"], link["to"]]))
            row = rates.setdefault(one, {})
            rate = figure(link["gb_s"])
            # Twice the limit, so that any slow link is clearly worse than any other.
            row[other] = min(rate if rate < fine else 2 * fine, row.get(other, math.inf))
        return HostOrder(
            source=str(path),
            ring=ring,
            left_out=tuple(name for name in names(document.get("hosts", [])) if name not in chosen),
            slow_hosts=names(document.get("slow_hosts", [])),
            gb_s=rates,
        )
