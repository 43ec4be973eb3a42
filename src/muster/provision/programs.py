"""Running a site's programs on a node, after the `pre_setup` and `modules` that they may need."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from muster.agent import programs
from muster.core.nodes import shell_argv
from muster.core.text import screen_lines
from muster.fleet.node import Node

_TAIL = 20


@dataclass(frozen=True)
class Followed:
    status: int
    tail: tuple[str, ...]  # the end of its output

    @property
    def excerpt(self) -> str:
        return "Its output ends:" + "".join(f"\n  {line}" for line in self.tail or ["(nothing)"])


def after_prelude(node: Node, prelude: str, argv: Sequence[str]) -> list[str]:
    """What the prelude prints goes to standard error, since standard output may be data."""
    if not prelude:
        return list(argv)
    shell = shell_argv(node.facts.bash, pipefail=False)
    script = f'muster_prelude() {{\n{prelude}\n}}\nmuster_prelude >&2 </dev/null\nexec "$@"'
    return [*shell, script, "muster", *argv]


async def follow(
    node: Node,
    argv: Sequence[str],
    on_line: Callable[[str], None] = lambda line: None,
    env: Mapping[str, str] | None = None,
    cwd: str = "/",
) -> Followed:
    """Run a program for as long as it takes. Raises HostError if it cannot start."""
    key, tail, rest = os.urandom(8).hex(), deque[str](maxlen=_TAIL), ""
    await node.call(programs.start, key=key, argv=list(argv), env=dict(env or {}), cwd=cwd)
    while True:
        news = await node.call(programs.follow, key=key, wait=0.5)
        text = rest + news["said"] + "\n" * (news["status"] is not None)
        whole, _, rest = text.rpartition("\n")
        rest = rest[-10_000:]
        for line in filter(str.strip, screen_lines(whole.encode(errors="replace"), 500)):
            tail.append(line)
            on_line(line)
        if news["status"] is not None:
            return Followed(news["status"], tuple(tail))
