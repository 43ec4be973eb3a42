"""The batch script. All that it does is to find a Python, and hand over to Muster's controller."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from muster.core import hostlist
from muster.core.errors import InputError
from muster.core.shell import Quoting, quote, quote_path
from muster.core.slurm import Slurm

LOG_NAME = "slurm-%j.out"
NO_PYTHON = "muster: found no Python 3.10 or newer on this node. Name one with slurm.python."
_NEW_ENOUGH = "import sys; sys.exit(sys.version_info < (3, 10))"


@dataclass(frozen=True)
class Request:
    """What one job asks for, beside the cluster's own keys."""

    name: str
    folder: str  # the job's own; it is how the job is known in the queue
    nodes: int
    ranks_per_node: int
    survives_nodes: bool = False  # it has spares
    requeue: bool = False  # Slurm may start it again, as when the controller's own node fails


def warning_signal(slurm: Slurm) -> str | None:
    """What Slurm sends the controller, which then sends `slurm.signal` to the ranks. The two
    differ where the controller would take the warning for the end itself."""
    return slurm.signal and (slurm.signal if slurm.signal.startswith("USR") else "USR1")


def python_finder(pythons: Sequence[str], arguments: str) -> list[str]:
    """Lines of shell that run `arguments` with the first of `pythons` that is new enough."""
    return [
        f"for python in {' '.join(map(quote_path, pythons))}; do",
        f"  if \"$python\" -ISc '{_NEW_ENOUGH}' 2>/dev/null; then",
        f'    exec "$python" -E {arguments}',
        "  fi",
        "done",
        f"echo {shlex.quote(NO_PYTHON)} >&2",
        "exit 127",
    ]


def batch_script(
    slurm: Slurm, request: Request, pythons: Sequence[str], argv: Sequence[str]
) -> str:
    """`argv` is run by the first of `pythons` that is new enough."""
    warning = warning_signal(slurm)
    settings = {
        "job-name": re.sub(r"[^\w.+-]", "_", request.name),
        "nodes": request.nodes,
        # Without a number of processors, each rank gets at least one.
        "ntasks-per-node": 1 if slurm.cpus_per_node else request.ranks_per_node,
        "cpus-per-task": slurm.cpus_per_node,
        "gpus-per-node": slurm.gpus_per_node if slurm.gpus else None,
        "mem": slurm.memory,
        "time": slurm.time,
        "account": slurm.account,
        "partition": slurm.partition,
        "qos": slurm.qos,
        "exclude": hostlist.fold(slurm.exclude) or None,
        "signal": warning and f"B:{warning}@{slurm.signal_lead}",
        "chdir": request.folder,
        "output": LOG_NAME,
        "open-mode": "append",
    }
    options = [f"--{name}={value}" for name, value in settings.items() if value is not None]
    options += ["--no-kill"] if request.survives_nodes else []
    options += ["--requeue"] if request.requeue else []
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {_directive(option)}" for option in (*options, *slurm.options)),
        "",
        *([f"trap '' {warning}  # until the controller is there to pass it on"] if warning else []),
        *python_finder(pythons, " ".join(f'"{quote(word, Quoting.DOUBLE)}"' for word in argv)),
    ]
    return "\n".join(lines) + "\n"


def _directive(option: str) -> str:
    """sbatch splits these lines at spaces, and knows quotes, backslashes and `#`."""
    if not option.isprintable():
        raise InputError(f"{option!r} cannot stand in a batch script: it has a control character.")
    match = re.fullmatch(r"(--[\w-]+=?|-\w)(.*)", option)
    flag, value = match.groups() if match else ("", option)
    if re.fullmatch(r"[\w@%+:./,=\[\]-]*", value):
        return option
    return flag + '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
