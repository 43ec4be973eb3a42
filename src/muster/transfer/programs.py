"""Running a site's programs on a node, after the `pre_setup` and `modules` that they may need."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from muster.core.mask import Mask
from muster.core.nodes import shell_argv
from muster.core.text import screen_lines
from muster.fleet.node import Node
from muster.fleet.program import Program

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
    mask: Mask | None = None,
) -> Followed:
    """Run a program for as long as it takes. Raises HostError if it cannot start."""
    tail, rest = deque[str](maxlen=_TAIL), b""

    def hear(data: bytes) -> None:
        nonlocal rest
        whole, _, rest = (rest + (data or b"\n")).rpartition(b"\n")
        rest = rest[-10_000:]
        whole = mask.show_bytes(whole) if mask else whole  # before a line is cut inside a secret
        for line in filter(str.strip, screen_lines(whole, 500)):
            tail.append(line)
            on_line(line)

    program = Program(node, argv, hear, env=env, folders=[cwd])
    program.write(b"", last=True)
    return Followed(await program.status, tuple(tail))
