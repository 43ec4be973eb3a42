"""Keeping each rank on the CPUs near its accelerator, wherever that cannot make it slower.

The rank's own shell binds itself, so this works under every launcher and in containers. It does so
only if it finds the devices and the CPUs that the choice was made for.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from muster.agent.probes.facts import ROCR, VISIBLE_DEVICES, chosen_devices
from muster.core.container import DOCKER_LIKE
from muster.core.manifest import Run
from muster.core.shell import quote
from muster.launch.defaults import still_open
from muster.launch.placement import Device, Topology
from muster.launch.processes import Launch, job_layers
from muster.network.settings import mentions

# A command with one of these chooses its devices or its CPUs by itself.
_BINDERS = ("numactl", "taskset", "hwloc-bind")
_OWN_CHOICE = ("_VISIBLE_", "CUDA_DEVICE_ORDER", *_BINDERS)
_OWN_OPTIONS = ("--cpuset", "--gpu", "--runtime", "--device", "--cpu-bind", "--cpu_bind")
_POLICY = "MPICH_OFI_NIC_POLICY"


def wants_binding(run: Run, shares: bool = False) -> bool:
    """One process on a node may drive all of its accelerators, unless the run `shares` it."""
    if (
        run.bind == "none"
        or (run.ranks_per_node < 2 and not shares)
        or run.launcher in ("node", "none", "ray")
    ):
        return False
    box = run.container
    if box and (box.name or any(word.startswith(_OWN_OPTIONS) for word in box.options)):
        return False  # its devices are not the node's
    return not any(word in run.command for word in _OWN_CHOICE)


def binding_lines(launch: Launch, node: int) -> dict[int, str]:
    """Shell text for each local rank, for the end of its prelude. Empty if there is none."""
    attempts, unbound = _attempts(launch, node), _if_unbound(launch, node)
    if not attempts:
        return dict.fromkeys(range(launch.run.ranks_per_node), unbound) if unbound else {}
    return {local: f"{attempt} || {unbound or ':'}" for local, attempt in attempts.items()}


def _if_unbound(launch: Launch, node: int) -> str:
    """A site's policy NUMA, as Frontier's, counts on srun to bind each rank, and Muster tells srun
    not to. Cray MPICH would then abort in MPI_Init."""
    run, context = launch.run, launch.placement.nodes[node]
    if run.launcher != "mpi" or mentions(run, "|".join([_POLICY, *_BINDERS])):
        return ""
    if _POLICY not in still_open(context.defaults, job_layers(run, context.host), run.command):
        return ""
    return f"case ${{{_POLICY}-}} in NUMA) export {_POLICY}=BLOCK;; esac"


def _attempts(launch: Launch, node: int) -> dict[int, str]:
    """For each local rank, a command that succeeds if it has bound the rank. Or for none."""
    run, context = launch.run, launch.placement.nodes[node]
    topology, engine = context.topology, context.engine
    if not (topology and wants_binding(run, bool(context.share))):
        return {}
    inherits = not engine or engine.runtime == "pyxis"
    expected = dict(engine.variables if engine and not inherits else topology.variables)
    before = dict(expected)
    layers = job_layers(run, context.host) + launch.own_devices(node)
    for change in (c for layer in layers for c in layer.env):
        if change.action == "set" and not change.secret:
            expected[change.name] = change.value
        elif change.action == "unset":
            expected.pop(change.name, None)
    names, seen = VISIBLE_DEVICES[context.vendor], expected
    is_engine = engine and engine.runtime in DOCKER_LIKE
    if engine and is_engine and engine.gpus:  # its container has just the job's, under new numbers
        if any(expected.get(name) != before.get(name) for name in names):
            return {}
        seen = expected | {k: v for k, v in topology.variables.items() if k in names}
    devices = _devices(context.vendor, topology, seen)
    allowed, lines = _cpus(topology.allowed), {}
    if context.share:  # the node's other devices will have their ranks too
        every = _devices(context.vendor, topology, topology.variables)
        by_device = dict(zip(every, near_cpus(every, allowed, len(every)), strict=False))
        fits = len(devices) == run.ranks_per_node and all(one in by_device for one in devices)
        near = [by_device[device] for device in devices] if fits else []
    else:
        near = near_cpus(devices, allowed, run.ranks_per_node)
    for local, cpus in enumerate(near):
        tests = [_is_as_expected(name, expected.get(name), local, len(devices)) for name in names]
        if not is_engine:  # `setup` or the launcher may have bound it; an engine starts afresh
            tests.append(f"grep -qx 'Cpus_allowed_list:.{topology.allowed}' /proc/self/status")
        mask = sum(1 << cpu for cpu in cpus)
        lines[local] = f"{{ {' && '.join(tests)} && taskset -p {mask:x} $$; }} >/dev/null 2>&1"
    return lines


def near_cpus(
    devices: Sequence[Device], allowed: frozenset[int], ranks: int
) -> list[frozenset[int]]:
    """For each rank, or for none. With fewer ranks than devices, a rank may drive several."""
    near = [_cpus(device.cpus) & allowed for device in devices]
    if len(near) != ranks or allowed in near:
        return []
    domains = Counter(near)
    overlap = sum(map(len, domains)) != len(frozenset().union(*domains))
    share = max(1, len(allowed) // ranks)
    return [] if overlap or any(len(cpus) // n < share for cpus, n in domains.items()) else near


def _devices(vendor: str, topology: Topology, variables: Mapping[str, str]) -> list[Device]:
    """In the order in which the job counts them. Empty if any is in doubt."""
    # CUDA counts the fastest first, and nvidia-smi by the bus.
    by_number = len({device.model for device in topology.devices}) == 1
    by_number |= variables.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    chosen = chosen_devices(vendor, variables, variables.get(ROCR))
    found = []
    for name in [device.number for device in topology.devices] if chosen is None else chosen:
        matches = [
            device
            for device in topology.devices
            if (
                device.uuid.startswith(name) if "-" in name else by_number and device.number == name
            )
        ]
        if len(matches) != 1:
            return []
        found += matches
    return found


def _is_as_expected(name: str, value: str | None, local: int, count: int) -> str:
    """`setup` may also narrow the list to the rank's own device, and DeepSpeed spells it out."""
    listed = list(map(str, range(count))) if value is None else value.split(",")
    values = ["unset" if value is None else value, ",".join(listed)]
    values += [listed[local]] if len(listed) == count else []
    patterns = "|".join(map(quote, dict.fromkeys(values)))
    return f"case ${{{name}-unset}} in {patterns}) ;; *) false;; esac"


def _cpus(listed: str) -> frozenset[int]:
    """From the kernel's form, as in 0-15,32-47."""
    spans = (part.split("-") for part in listed.split(",") if part)
    return frozenset(cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1))
