"""The checks that compare the hosts with each other. Pure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from muster.core.hostlist import fold
from muster.core.text import count
from muster.health.host_rules import memlock_limit
from muster.health.probe import HostProbe
from muster.health.verdicts import Seen, fail, folded, odd_hosts, ok, size, skip, warn

Judged = Iterator[tuple[HostProbe, Seen]]


def gpu_count(surveys: Sequence[HostProbe]) -> Judged:
    by_model: dict[str, dict[str, int]] = {}
    for survey in surveys:
        if found := survey.inventory:
            by_model.setdefault(found.gpus[0].name, {})[survey.node.name] = len(found.gpus)
    for survey in surveys:
        if not (found := survey.inventory):
            if survey.vendor:
                yield survey, skip("the vendor's tool gave no answer; see gpu-tool")
            continue
        have, alike = len(found.gpus), by_model[found.gpus[0].name]
        tally = Counter(alike.values())
        on_bus = sum(gpu.vendor == found.vendor for gpu in survey.fabric.gpus)
        fix = "One has probably fallen off the bus: look at the kernel log, and reboot the host."
        if have < max(tally, key=lambda number: (tally[number], number)):
            yield survey, fail(f"it has fewer accelerators than others: {folded(alike)}", fix)
        elif have < on_bus and not survey.system.confined:
            yield survey, warn(f"{found.tool} lists {have} of the {on_bus} on the PCI bus", fix)
        else:
            yield survey, ok(models(survey))


def models(survey: HostProbe) -> str:
    if not survey.inventory:
        number = survey.node.facts.accelerators
        return count(number, f"{survey.vendor} accelerator".strip()) if number else "none"
    names = Counter(gpu.name for gpu in survey.inventory.gpus)
    return " + ".join(f"{number} x {name}" for name, number in names.items())


def addresses(surveys: Sequence[HostProbe]) -> Judged:
    holders: dict[str, dict[object, str]] = {}
    for survey in surveys:
        machine = survey.node.facts.hostname, survey.node.facts.addresses
        for entry in survey.system.addresses:
            if entry.interface != "lo":
                holders.setdefault(entry.address, {})[machine] = survey.node.name
    shared = {address: fold(held.values()) for address, held in holders.items() if len(held) > 1}
    for survey in surveys:
        entries = [entry for entry in survey.system.addresses if entry.address in shared]
        for entry in entries:
            message = (
                f"{entry.interface} has the address {entry.address} on {shared[entry.address]}"
            )
            fix = (
                "MPI and NCCL hang if they choose it. `muster run` avoids it; for other "
                "launchers, use `muster net env --shell`."
            )
            yield survey, warn(message, fix)
        if not entries:
            yield survey, ok("no other host has one of its addresses")


def _joined(values: Iterable[str]) -> str:
    return " + ".join(sorted(set(values) - {""}))


def _rounded(memory: int) -> str:
    """Firmware keeps a little, and not the same on every host."""
    return size(float(f"{memory / 2**30:.2g}") * 2**30) if memory else ""


# What to compare. A host that has nothing to say about one is left out of that comparison.
_TRAITS: Mapping[str, Callable[[HostProbe], object]] = {
    "the accelerators": lambda s: "" if s.trouble else models(s),
    "the driver": lambda s: (s.inventory and s.inventory.driver) or s.node.facts.driver,
    "the accelerators' firmware": lambda s: _joined(gpu.firmware for gpu in s.gpus),
    "the adapters' firmware": lambda s: _joined(port.firmware for port in s.fabric.ports),
    "the system": lambda s: s.node.facts.system,
    "the kernel": lambda s: s.node.facts.kernel,
    "the number of CPUs": lambda s: s.look.cpus or "",
    "the memory": lambda s: _rounded(min(s.system.memory, s.system.memory_limit or 1 << 62)),
    "the memlock limit": lambda s: "unlimited" if memlock_limit(s) < 0 else size(memlock_limit(s)),
    "the number of huge pages": lambda s: "" if s.system.hugepages is None else s.system.hugepages,
    "the CPU governor": lambda s: _joined(s.system.governors),
    "the job's Python": lambda s: s.stack.python if s.stack else "",
}


def odd_one_out(surveys: Sequence[HostProbe]) -> Judged:
    if len(surveys) < 2:
        return
    odd = set()
    by_name = {survey.node.name: survey for survey in surveys}
    for trait, read in _TRAITS.items():
        values = {name: value for name, s in by_name.items() if (value := read(s)) != ""}
        message = f"hosts differ in {trait}: {folded(values)}"
        for name in odd_hosts(values):
            odd.add(name)
            yield by_name[name], warn(message, "Make it like the others, or leave it out with -x.")
    yield from ((s, ok("it is like the others")) for name, s in by_name.items() if name not in odd)
