"""Huge pages, the CPU governor and other settings of the kernel's."""

from __future__ import annotations

import re
from collections.abc import Mapping
from shlex import quote

from muster.agent.probes import settings
from muster.core.errors import HostError
from muster.core.prepare import AUTO
from muster.core.text import count
from muster.fleet.node import Node
from muster.hosts.root import Root
from muster.hosts.setup.changes import RootChange, StepPlan, drop_in, put
from muster.hosts.setup.outcome import Skip

# The last name wins at boot, and 99-sysctl.conf is /etc/sysctl.conf.
_SYSCTL_FILE = "/etc/sysctl.d/99-zz-muster-{}.conf"
_GOVERNOR_FILE = "/etc/tmpfiles.d/muster-governor.conf"
_CPUFREQ = "/sys/devices/system/cpu/cpu[0-9]*/cpufreq"
_KIB_PER_CPU = 2 * 110 * 1024  # Intel's rule for Gaudi hosts


async def plan_hugepages(node: Node, root: Root, pages: str) -> StepPlan:
    if pages == AUTO:
        files = await node.call(settings.read, patterns=["/proc/meminfo", "/proc/stat"])
        pages = str(automatic_pages(files["/proc/meminfo"] or "", files["/proc/stat"] or ""))
    return await plan_sysctl(node, root, {"vm.nr_hugepages": pages}, "hugepages")


def automatic_pages(meminfo: str, stat: str) -> int:
    """220 MiB for each CPU, and at most half of the memory."""
    kib = {name: int(size) for name, size in re.findall(r"^(\w+):\s+(\d+)", meminfo, re.M)}
    if not kib.get("Hugepagesize"):
        raise Skip("has a kernel without huge pages.")
    cpus = len(re.findall(r"^cpu\d", stat, re.M))
    return min(cpus * _KIB_PER_CPU, kib["MemTotal"] // 2) // kib["Hugepagesize"] + 1


async def plan_sysctl(
    node: Node, root: Root, wanted: Mapping[str, str], step: str = "sysctl"
) -> StepPlan:
    own, paths = _SYSCTL_FILE.format(step), {name: sysctl_path(name) for name in wanted}
    patterns = [*paths.values(), "/etc/sysctl.d/*.conf", "/etc/sysctl.conf"]
    found: dict[str, str | None] = await node.call(settings.read, patterns=patterns)
    changes = []
    for name, value in wanted.items():
        if (path := paths[name]) not in found:
            advice = "Check its spelling, and that its module is loaded."
            raise HostError(node.name, f"has no kernel setting {name}", advice)
        if (text := found[path]) is None:
            text = await root.run(node, f"cat {quote(path)}")
        if (now := " ".join(text.split())) != value:
            trouble = f"has {name} at {now} after it was set to {value}"
            if step == "hugepages":
                trouble += ", so it has too little free memory in whole pages"
            changes.append(
                RootChange(f"{name}: {now} -> {value}", put(value, path), put(now, path), trouble)
            )
    changes += drop_in(own, [f"{name} = {value}" for name, value in wanted.items()], found)
    return StepPlan(changes, _rivals(found, own, {paths[name]: wanted[name] for name in wanted}))


def sysctl_path(name: str) -> str:
    """As sysctl.d has it: if a dot comes first, dots and slashes change places."""
    dotted = re.match(r"\w+\.", name)
    return "/proc/sys/" + (name.translate(str.maketrans("./", "/.")) if dotted else name)


def _rivals(found: Mapping[str, str | None], own: str, wanted: Mapping[str, str]) -> str:
    """Others' files are never edited, so say where one that is read after ours disagrees."""
    for file, text in found.items():
        if file == "/etc/sysctl.conf" or (file.startswith("/etc/sysctl.d/") and file > own):
            for name, value in re.findall(r"^\s*-?([\w./-]+)\s*=(.*)", text or "", re.M):
                if wanted.get(sysctl_path(name)) not in (None, " ".join(value.split())):
                    return (
                        f"{file} sets {name} to {value.strip()}, and `sysctl --system` reads it "
                        "after Muster's file. Remove that line."
                    )
    return ""


async def plan_governor(node: Node, governor: str) -> StepPlan:
    current, offer = f"{_CPUFREQ}/scaling_governor", f"{_CPUFREQ}/scaling_available_governors"
    found = await node.call(settings.read, patterns=[current, offer, _GOVERNOR_FILE])
    cpus = {path: (text or "").strip() for path, text in found.items() if path.endswith("governor")}
    if not cpus:
        raise Skip("has no CPU frequency control, as is usual in a virtual machine.")
    offered = next((text or "" for path, text in found.items() if path.endswith("governors")), "")
    if offered.strip() and governor not in offered.split():
        advice = f"Choose from: {', '.join(offered.split())}."
        raise HostError(node.name, f"has no governor {governor}", advice)
    changes = []
    if others := {path: now for path, now in cpus.items() if now != governor}:
        was = "/".join(sorted(set(others.values())))
        changes.append(
            RootChange(
                f"{was} -> {governor} on {count(len(others), 'CPU')}",
                f'for cpu in {current}; do echo {governor} > "$cpu" || :; done',  # some are offline
                "; ".join(put(now, path) for path, now in others.items()),
            )
        )
    return StepPlan(changes + drop_in(_GOVERNOR_FILE, [f"w {current} - - - - {governor}"], found))
