"""Changes that need root: making them, and seeing that they took."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from shlex import quote

from muster.core import debug
from muster.core.errors import HostError
from muster.fleet.node import Node
from muster.hosts.root import NoRoot, Root
from muster.hosts.setup.outcome import Skip, StepOutcome

_HEADING = "# Written by `muster setup`, which replaces this file."
_TIMEOUT = 900.0  # a package manager on a slow mirror; huge pages on fragmented memory


@dataclass(frozen=True)
class RootChange:
    what: str
    script: str
    # Set for a change to the running kernel. Those come first, and must take before any file is
    # written, so that a value that the kernel refuses is never left to fail at each boot.
    undo: str = ""
    trouble: str = ""  # what to say if this is still to do after it has been done


@dataclass(frozen=True)
class StepPlan:
    changes: list[RootChange]
    warning: str = ""


def drop_in(path: str, lines: list[str], found: dict[str, str | None]) -> list[RootChange]:
    """Make `path`, a file of Muster's own, hold `lines`. `found` is from `settings.read`."""
    old = (found.get(path) or "").splitlines()
    if old == [_HEADING, *lines]:
        return []
    gone = [f"-{line}" for line in old if line not in (_HEADING, *lines)]
    new = [f"+{line}" for line in lines if line not in old]
    words = " ".join(map(quote, (_HEADING, *lines)))
    script = (
        f"mkdir -p {os.path.dirname(path)} && printf '%s\\n' {words} > {path}.new "
        f"&& mv {path}.new {path}"
    )
    return [RootChange(f"{path}: {', '.join(gone + new) or 'rewritten'}", script)]


def put(value: str, path: str) -> str:
    return f"printf '%s\\n' {quote(value)} > {quote(path)}"


async def converge(
    node: Node, root: Root, plan: Callable[[], Awaitable[StepPlan]], dry_run: bool
) -> StepOutcome:
    """Do what `plan` finds to do. It is called again to read the state back."""
    changes: list[RootChange] = []
    try:
        first = await plan()
        changes = first.changes
        if changes and not dry_run:
            await _apply(node, root, plan, changes)
    except Skip as skip:
        return StepOutcome("skipped", str(skip))
    except NoRoot as error:
        scripts = tuple(change.script for change in changes)
        why = f"needs root, and the host {error.account}"
        return StepOutcome("skipped", why, commands=scripts, needs_root=True)
    except HostError as error:
        return StepOutcome.failure(error)
    status = StepOutcome.of(*(change.what for change in changes))
    return StepOutcome(status.status, first.warning, status.changes)


async def _apply(
    node: Node, root: Root, plan: Callable[[], Awaitable[StepPlan]], changes: list[RootChange]
) -> None:
    async def make(batch: list[RootChange], live: bool) -> None:
        await root.run(node, "\n".join(f"{c.script} || exit" for c in batch), _TIMEOUT)
        if left := [c for c in (await plan()).changes if c.undo or not live]:
            problem = left[0].trouble or f"still differs after the change ({left[0].what})"
            raise HostError(node.name, problem, "The old values are back." if live else "")

    if live := [change for change in changes if change.undo]:
        try:
            await make(live, True)
        except HostError:
            with debug.suppress(HostError):
                await root.run(node, "set +e\n" + "\n".join(change.undo for change in live))
            raise
    if lasting := [change for change in changes if not change.undo]:
        await make(lasting, False)
