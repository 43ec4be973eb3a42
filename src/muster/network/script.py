"""Each host's network variables as one env.sh. Pure."""

from __future__ import annotations

from collections.abc import Mapping

from muster.core.shell import quote
from muster.network.variables import Settings

_HEAD = "# From `muster net env --shell`. Source it on each host, in the job's own shell."


def env_script(hosts: Mapping[str, Settings], hostnames: Mapping[str, str]) -> str:
    """`hostnames` is what `uname -n` says on each. What all the hosts share comes first."""
    first = next(iter(hosts.values()), {})
    common = {
        name: setting
        for name, setting in first.items()
        if all(name in own and own[name].value == setting.value for own in hosts.values())
    }
    groups: dict[tuple[str, ...], list[str]] = {}
    for host, own in hosts.items():
        lines = _exports({name: own[name] for name in own if name not in common})
        groups.setdefault(tuple(lines), []).extend([host, hostnames[host]])
    lines = [_HEAD, *_exports(common)]
    if any(groups):
        lines.append('case "${MUSTER_HOST:-$(uname -n)}" in')
        for exports, names in groups.items():
            # A name that two hosts have cannot tell them apart.
            rivals = {name for key, others in groups.items() if key != exports for name in others}
            patterns = "|".join(quote(name) for name in dict.fromkeys(names) if name not in rivals)
            if patterns:
                lines += [f"{patterns})", *(f"    {line}" for line in exports), "    ;;"]
        complaint = "env.sh does not know ${MUSTER_HOST:-$(uname -n)}; set MUSTER_HOST to its name."
        lines += ["*)", f'    echo "{complaint}" >&2', "    ;;", "esac"]
    return "\n".join(lines)


def _exports(settings: Settings) -> list[str]:
    lines = []
    for name, setting in settings.items():
        if name.isascii() and name.isidentifier():
            lines.append("# " + " ".join(setting.reason.split()))
            value = setting.value
            lines.append(f"unset {name}" if value is None else f"export {name}={quote(value)}")
    return lines
