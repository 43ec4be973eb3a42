"""The limits on locked memory and open files that a login gets."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping

from muster.agent.probes import settings
from muster.backends.ssh.transport import Route, SshTransport
from muster.core.errors import HostError
from muster.fleet.node import Node
from muster.fleet.pipes import capture
from muster.fleet.transport import NoHello
from muster.hosts.root import Root
from muster.hosts.setup.changes import StepPlan, drop_in
from muster.hosts.setup.outcome import StepOutcome

_FILE = "/etc/security/limits.d/zz-muster-{}.conf"
_CEILING = "/proc/sys/fs/nr_open"
_ULIMIT_FLAGS = {"memlock": "-l", "nofile": "-n"}


async def plan_limit(node: Node, item: str, value: str, sysctl: Mapping[str, str]) -> StepPlan:
    """`sysctl` is what an earlier step is yet to set, in a dry run."""
    path = _FILE.format(item)
    found = await node.call(settings.read, patterns=[path, _CEILING])
    ceiling = (sysctl.get("fs.nr_open") or found.get(_CEILING) or "").strip()
    if item == "nofile" and ceiling.isdigit() and int(value) > int(ceiling):
        # pam_limits may refuse every login over a limit that it cannot set.
        advice = "Ask for fewer, or raise fs.nr_open under `sysctl`."
        raise HostError(node.name, f"allows at most {ceiling} open files", advice)
    return StepPlan(drop_in(path, [f"{who} - {item} {value}" for who in ("*", "root")], found))


async def confirm(
    ssh: SshTransport, node: Node, root: Root, item: str, value: str, outcome: StepOutcome
) -> StepOutcome:
    """`outcome`, with what a new login says to it. A shared connection keeps its old limits."""
    got, refusal = await _fresh_limit(ssh, node, item)
    if got is None and outcome.changes:
        # pam_limits refuses a login whose limit it cannot set. Our agent's may be the last way in.
        path = _FILE.format(item)
        try:
            await root.run(node, f"rm {path}")
        except HostError as error:
            return StepOutcome.failure(error)
        return StepOutcome(
            "failed", f"let no new login in ({refusal}), so {path} was removed again."
        )
    if got in (None, value):
        return outcome
    warning = (
        f"A new login still gets {got}, not {value}. Check that sshd has `UsePAM yes`, and that "
        "no line for this user or group in /etc/security/limits.conf or limits.d overrides it."
    )
    return dataclasses.replace(outcome, message=warning)


async def _fresh_limit(ssh: SshTransport, node: Node, item: str) -> tuple[str | None, str]:
    """The limit, or why there is none to read."""
    ask = f"sh -c 'echo; echo limit $(ulimit {_ULIMIT_FLAGS[item]})'"

    async def attempt(route: Route, deadline: float) -> str:
        status, out, said = await capture(route.argv(ask, "ControlMaster=no"), deadline)
        if not (found := re.findall(r"^limit (\w+)", out, re.M)):
            raise NoHello(None if status < 0 else 255, said)
        return str(found[-1])

    await ssh.retire(node.host)
    try:
        return await ssh.log_in(node.host, attempt), ""
    except HostError as error:
        return None, error.problem
