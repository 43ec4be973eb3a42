"""The checks on one host's disks, limits and settings. Pure."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from muster.core.durations import format_duration
from muster.core.text import count, screen_lines
from muster.health.probe import SHM, Disk, HostProbe
from muster.health.verdicts import Seen, fail, ok, or_ok, size, skip, warn
from muster.network.settings import Setting, in_force, mentions, misfits, own_settings

_GIB = 1 << 30
_DEAD_MOUNT = "The mount is dead or very slow: remount it, or reboot the host."


def login_noise(probe: HostProbe) -> Iterable[Seen]:
    lines = [line for line in screen_lines(bytes(probe.node.decoder.noise), 60) if line.strip()]
    if not lines:
        return [ok("a login prints nothing")]
    fix = (
        "Make ~/.bashrc silent in shells that are not interactive: rsync and DeepSpeed trip on it."
    )
    return [warn(f'a login prints "{lines[0].strip()}"', fix)]


def disk(probe: HostProbe) -> Iterable[Seen]:
    storage, late = probe.cluster.storage or "~", format_duration(probe.timeout)
    problems, free = [], []
    for folder, found in probe.look.disks.items():
        if folder == SHM:
            continue
        # A job can do without the others.
        verdict = fail if folder == storage else warn
        if found is None:
            problems.append(fail(f"{folder} timed out after {late}", _DEAD_MOUNT))
        elif found.error:
            problems.append(verdict(f"{folder} cannot be used: {found.error}", "Check the path."))
        elif folder == probe.cluster.storage and not found.writable:
            problems.append(fail(f"{folder} is not writable", "Set `storage` to one that is."))
        elif shortage := _shortage(found):
            full, text = shortage
            fix = "Free some space, or set `storage`." if folder == storage else "Free some space."
            problems.append((verdict if full else warn)(f"{folder} {text}", fix))
        else:
            free.append(f"{size(found.free)} free in {folder}")
    if probe.look.workdir is None and not problems:
        problems.append(fail(f"its working folder timed out after {late}", _DEAD_MOUNT))
    return or_ok(problems, ", ".join(free))


def _shortage(found: Disk) -> tuple[bool, str] | None:
    """Whether the disk is as good as full, and what it is short of."""
    if not found.size:
        return None  # some network file systems give no figures
    left = found.free / found.size
    space = f"has {size(found.free)} free of {size(found.size)}"
    if left <= 0.02 and found.free < _GIB:
        return True, f"is full: it {space}"
    # CephFS has no limit, and gives -1 for the free ones.
    if found.inodes and 0 <= found.free_inodes < max(100, min(10_000, 0.05 * found.inodes)):
        return found.free_inodes < 100, f"has only {count(found.free_inodes, 'free inode')}"
    return (False, space) if found.free < _GIB or left <= 0.05 else None


def shm(probe: HostProbe) -> Iterator[Seen]:
    inside = probe.run.container and probe.stack and probe.stack.shm
    found = Disk(inside[0], inside[1]) if inside else probe.look.disks.get(SHM)
    if not found or found.error:
        yield skip(f"{SHM} cannot be read")
        return
    message = f"{SHM} has {size(found.free)} free of {size(found.size)}"
    message += " in the container" if inside else ""
    if found.size and found.free < _GIB:
        fix = (
            "NCCL and data loaders need it. Remove what old jobs left there, or enlarge it "
            "(`--shm-size` in a container)."
        )
        yield (fail if found.free <= 0.02 * found.size else warn)(message, fix)
    else:
        yield ok(message)


def memlock_limit(probe: HostProbe) -> int:
    """In the job's own environment, if that has been looked at."""
    return probe.stack.memlock if probe.stack else probe.look.memlock[0]


def memlock(probe: HostProbe) -> Iterator[Seen]:
    limit, wanted = memlock_limit(probe), probe.prepare.memlock
    message = f"a job can lock {size(limit)} of memory"
    fix = "Set `prepare: {memlock: unlimited}` and run `muster setup`."
    rdma = probe.fabric.slingshot or any(port.active for port in probe.fabric.ports)
    if limit < 0:
        yield ok("a job can lock any amount of memory")
    elif rdma and limit < _GIB:
        yield fail(f"{message}, too little for RDMA", fix)
    elif wanted and (not wanted.isdigit() or limit < int(wanted) << 10):
        yield warn(f"{message}, and `prepare` asks for {wanted}", "Run `muster setup`.")
    else:
        yield ok(message if rdma else f"{message}; without RDMA it needs no more")


def memory(probe: HostProbe) -> Iterator[Seen]:
    system, accelerators = probe.system, probe.node.facts.accelerators
    limit = system.memory_limit
    message = f"{size(system.available)} of {size(system.memory)} is available"
    if not system.memory:
        yield skip("/proc/meminfo cannot be read")
    elif limit and limit < min(system.memory, _GIB * max(1, 4 * accelerators)):
        fix = "Raise the cgroup's limit (`slurm: {memory: ...}`), or ranks will be killed."
        yield warn(f"a job may use only {size(limit)} of the host's {size(system.memory)}", fix)
    elif system.available < min(0.05 * system.memory, 16 * _GIB):
        yield warn(f"only {message}", "End what holds the memory, or use another host.")
    else:
        yield ok(message)


def cpus(probe: HostProbe) -> Iterator[Seen]:
    look = probe.look
    ranks = max(probe.run.ranks_per_node, len(probe.devices))
    message = f"a job may use {look.cpus} of {count(look.all_cpus, 'CPU')}"
    too_few = look.cpus < ranks or look.cpus <= max(1, len(probe.devices))
    if look.cpus < look.all_cpus and too_few:
        yield warn(message, "Ask for more (`slurm: {cpus_per_node: N}`), or lift the affinity.")
    else:
        yield ok(message)


def hugepages(probe: HostProbe) -> Iterator[Seen]:
    have, wanted = probe.system.hugepages, probe.prepare.hugepages
    if have is None:
        yield skip("this kernel has no huge pages")
    elif wanted and have < (int(wanted) if wanted.isdigit() else 1):
        yield warn(f"{have} huge pages, and `prepare` asks for {wanted}", "Run `muster setup`.")
    elif not have and not wanted and probe.vendor == "gaudi":
        fix = "Set `prepare: {hugepages: auto}` and run `muster setup`."
        yield warn("no huge pages, which Gaudi's runtime needs", fix)
    else:
        yield ok(count(have, "huge page"))


def governor(probe: HostProbe) -> Iterator[Seen]:
    have, wanted = probe.system.governors, probe.prepare.governor or "performance"
    if not have:
        yield skip("the CPUs' frequency is not under this kernel's control")
    elif have != (wanted,):
        fix = f"Set `prepare: {{governor: {wanted}}}` and run `muster setup`."
        yield warn(f"the CPU governor is {' and '.join(have)}, not {wanted}", fix)
    else:
        yield ok(wanted)


def build_locks(probe: HostProbe) -> Iterable[Seen]:
    if probe.look.locks is None:
        return [warn("the search for build locks timed out", _DEAD_MOUNT)]
    fix = "If no build is running, delete it: older releases of torch wait on it for ever."
    stale = list(probe.look.locks.items())[:10]
    seen = (warn(f"{path} is {format_duration(max(age, 0))} old", fix) for path, age in stale)
    return or_ok(seen, "no extension's build has left a lock")


def scripts(probe: HostProbe) -> Iterable[Seen]:
    files = probe.look.workdir.scripts if probe.look.workdir else {}
    if not files and not probe.run.command:
        return []
    problems = []
    for name, text in {"`run`": probe.run.command, **files}.items():
        if name in files and "\r\n" in text:
            fix = f"Bash takes the carriage returns for text. Remove them: sed -i 's/\\r$//' {name}"
            problems.append(fail(f"{name} has Windows line ends", fix))
        code = re.sub(r"(?m)^\s*#.*", "", text)
        if re.search(r"--rdzv[-_]backend[ =]+['\"]?c10d", code) and re.search("--node.rank", code):
            fix = "Use `launcher: torchrun`, or the static rendezvous with --master-addr."
            problems.append(warn(f"{name} gives --node-rank to c10d, which ignores it", fix))
    return or_ok(problems, "no known mistake in the command or its shell scripts")


def network_settings(probe: HostProbe) -> Iterable[Seen]:
    node, network = probe.node, probe.cluster.network
    known = own_settings(probe.run.environment, node.host, node.facts)
    own = {
        n: s
        for n, s in in_force(known, network).items()
        if not mentions(probe.run, f"{n}=|unset.*{n}")
    }
    for name, value in probe.stack.variables.items() if probe.stack else ():
        if name not in known or known[name].value != value or mentions(probe.run, f"{name}="):
            own[name] = Setting(value, "the job's `setup`, modules or image")
    # A check without an experiment is for any job that the hosts might get.
    several = (probe.run.nodes if probe.run.command else len(probe.cluster.hosts)) > 1
    seen = (
        (fail if misfit.fatal else warn)(f"it {misfit.problem}", misfit.fix)
        for misfit in misfits(own, network, node.facts, probe.fabric, several)
    )
    return or_ok(seen, "they fit the host" if own or network.declared else "none; Muster chooses")
