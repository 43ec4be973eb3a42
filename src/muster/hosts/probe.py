"""What `muster init` wants to know of a host."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass

from muster.fleet.node import Facts, Node
from muster.hosts import ports

_TIMEOUT = 20
# It is looked for and not imported, which would take seconds.
_FIND_TORCH = """
PATH=${1:+$1/bin:}$PATH
for python in python python3; do
  command -v $python >/dev/null && break
done
$python -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))' && echo $python
"""


@dataclass(frozen=True)
class HostFacts:
    facts: Facts
    python: str  # the command that has PyTorch, if one has
    has_folder: bool
    adapters: tuple[str, ...]  # those with a port that is up


async def read_host_facts(node: Node, folder: str, environment: str) -> HostFacts:
    """`environment` is the active venv or conda folder, which a run uses where it exists."""
    torch, inside, fabric = await asyncio.gather(
        node.run(["sh", "-c", _FIND_TORCH, "sh", environment], _TIMEOUT),
        node.run(["test", "-d", folder], _TIMEOUT),
        ports.status(node),
    )
    adapters = (port.device for port in fabric.ports if port.up and port.kind != "gaudi")
    return HostFacts(
        node.facts, torch.out.strip(), inside.status == 0, tuple(dict.fromkeys(adapters))
    )
