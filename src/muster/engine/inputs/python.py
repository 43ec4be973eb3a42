"""Asking a node which Python the job's environment leads to."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Mapping, Sequence

from muster.core import debug
from muster.core.codec import from_plain
from muster.core.container import ENGINES
from muster.core.environment import Environment
from muster.core.errors import HostError
from muster.core.inputs import Python
from muster.core.manifest import Run
from muster.core.nodes import JOB_PYTHON
from muster.core.shell import quote
from muster.fleet.node import Node
from muster.launch.containers.detect import run_shell
from muster.launch.containers.probe import runtime_of
from muster.launch.placing import place_on
from muster.launch.prelude import host_prelude, with_secrets
from muster.launch.processes import Launch, torch_variables

_TIMEOUT = 120.0
_SIGN = "muster-python "
# The first entry of the path is the job's folder, where a json.py may lie. Muster's own copies of
# the code and of the workloads are under `.muster`, and are known already.
_SCRIPT = f"""\
import sys; del sys.path[:not sys.path[0]]
import json, os, shutil
own = os.path.dirname(os.__file__)
path = [p for p in sys.path if os.path.exists(p) and p != own and "lib-dynload" not in p]
path = [p for p in path if "/.muster/" not in p]
found = [shutil.which(name) for name in sys.argv[1:] if not name.startswith("python")]
print("\\n{_SIGN}" + json.dumps(dict(
    version=sys.version.split()[0], executable=sys.executable,
    path=path, inodes=[os.stat(p).st_ino for p in path],
    programs=[p for p in found if p and not p.startswith(("/usr/bin/", "/bin/", "/usr/sbin/"))],
    packages=sorted(n for p in path if os.path.isdir(p) for n in os.listdir(p) if "-info" in n),
)))"""


async def ask_python(
    node: Node,
    run: Run,
    programs: Sequence[str],
    active: Environment | None,
    secrets: Mapping[str, str],
) -> Python | None:
    """None if there is none, or the environment cannot be built. Raises HostError."""
    # `setup` may write to the run's folder, so it gets one that is thrown away.
    scratch = f"/tmp/muster-python-{os.urandom(6).hex()}"
    placement = await place_on([node], run, f"{scratch}/work", scratch, f"{scratch}/.muster/none")
    launch = Launch(run, placement, active)
    command = " ".join([f"exec {JOB_PYTHON} -c", *map(quote, [_SCRIPT, *programs])])
    try:
        process = with_secrets(launch.rank(0, 0, command, torch_variables(run, 0, 0)), secrets)
    except ValueError:
        return None
    around = (
        f"mkdir -m 700 {scratch} {scratch}/work && : >{scratch}/hostfile && "
        f'{{ cd "$0" 2>/dev/null; "$@"; rm -rf {scratch}; }}'
    )
    ran = await node.run(["sh", "-c", around, process.cwd, *process.argv], _TIMEOUT, process.env)
    answer = _answer(ran.out)
    return from_plain(Python, answer) if answer else None


async def ask_container(node: Node, run: Run) -> dict[str, str]:
    """The packages of a container that is already up, which may no longer be its image's."""
    assert run.container
    with debug.suppress(HostError):
        if (runtime := await runtime_of(node, run)) in ENGINES:
            inside = quote(f"{JOB_PYTHON} -c {quote(_SCRIPT)}")
            command = f"{runtime} exec {quote(run.container.name)} sh -c {inside}"
            ran = await run_shell(node, host_prelude(run.environment), command)
            names = (name.rpartition(".")[0] for name in _answer(ran.out).get("packages", ()))
            return {f"package {n.partition('-')[0].lower()}": n.partition("-")[2] for n in names}
    return {}


def _answer(output: str) -> dict[str, list[str]]:
    _, sign, text = output.rpartition(_SIGN)
    with contextlib.suppress(ValueError):
        return dict(json.loads(text.partition("\n")[0])) if sign else {}
    return {}
