"""Why ssh failed, and what to do about it."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping

from muster.core.cluster import Host
from muster.core.errors import HostError
from muster.fleet.transport import NoHello

# From 9.5 on, OpenSSH mostly prints only `Connection closed`. The pipe breaks where the other end
# has gone before ssh could greet it.
_DROPPED = re.compile(
    r"(?m)(kex|ssh)_exchange_identification|Session open refused"
    r"|^Connection (closed|reset) by \S+ port \d+"
    r"|Connection to \S+ port \d+: (Broken pipe|Connection reset)"
)
_FINAL = re.compile(
    r"open failed|Permission denied|Host key verif|Could not resolve|connect to host"
)


def was_dropped(failure: NoHello) -> bool:
    """Whether a busy server turned us away (MaxStartups). A refused login is never tried again:
    newer servers penalise that."""
    said = failure.said
    return failure.status == 255 and bool(_DROPPED.search(said)) and not _FINAL.search(said)


def explain(
    host: Host, settings: Mapping[str, str], failure: NoHello, python: str | None = None
) -> HostError:
    if failure.status not in (None, 255):
        return failure.on_node(host.name, python)
    said, name = failure.said, host.name
    address, port = settings.get("hostname", host.target), settings.get("port", "22")
    login = f"ssh {'' if port == '22' else f'-p {port} '}{settings.get('user')}@{host.target}"
    if failure.status is None:
        advice = f"Try `{login} true`: a login script or a dead mount may be holding it up."
        return HostError(name, "did not answer in time", advice)
    if re.search(r"HOST IDENTIFICATION HAS CHANGED|Host key for \S+ has changed", said):
        # The key may be the jump host's.
        named = re.search(r"Host key for (\S+) has changed", said)
        entry = named[1] if named else address if port == "22" else f"[{address}]:{port}"
        return HostError(
            name,
            f"was refused: the host key of {entry} has changed",
            "If the machine was reinstalled, remove the old key with "
            f"`ssh-keygen -R {shlex.quote(entry)}`. If not, someone may be posing as it.",
            "environment",
        )
    if "Host key verification failed" in said:
        advice = f"Run `{login}` once to check and record it."
        return HostError(name, "was refused: its host key is not known", advice, "environment")
    if re.search(r"Permission denied \(|Too many authentication failures", said):
        return HostError(
            name,
            f"refused the login: {failure.last_words}",
            f"`{login} true` must work without a prompt. Check `ssh: {{user, key}}`, or ssh-add.",
            "environment",
        )
    if "Could not resolve hostname" in said:
        advice = "Check its spelling, or define it in ~/.ssh/config."
        return HostError(name, f"is unreachable: {failure.last_words}", advice)
    advice = f"Check that it is up and runs sshd, or leave it out with `-x {shlex.quote(name)}`."
    return HostError(name, f"is unreachable: {failure.last_words}", advice)
