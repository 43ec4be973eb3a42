"""The CPUs and memory that go with a job's GPUs. Left to itself, Slurm gives a task one CPU."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from muster.backends.scheduler import JobRequest, NoAnswer
from muster.backends.slurm import client
from muster.backends.slurm.config import Slurm, gpus_in
from muster.core import debug, hostlist

Fields = Mapping[str, str]

# With one of these options, or its variable, the user has chosen.
_CPUS = ("mincpus", "core-spec", "thread-spec", "ntasks-per-core")
_MEMORY = ("mem", "mem-per-node", "mem-per-gpu")


@dataclass(frozen=True)
class Share:
    cpus_per_task: int | None = None
    memory: str | None = None
    reason: str = ""


def default_share(slurm: Slurm, request: JobRequest) -> Share:
    """What to add to the job's request. Raises NoAnswer during an outage."""
    whole = _value(slurm, "exclusive") not in (None, "user", "mcs", "topo")
    if not slurm.gpus or whole or _given(slurm, "mem-per-cpu"):
        return Share()
    try:
        config = client.config(slurm.cluster)
        partitions = _partitions(slurm)
        names = ",".join(p["Nodes"] for p in partitions if p.get("Nodes", "(null)") != "(null)")
        nodes = _show(slurm, "node", names) if names else []
    except NoAnswer as error:
        if error.may_pass:
            raise
        return Share(
            reason="Slurm does not describe its nodes, so CPUs and memory are its default."
        )
    share = share_of(slurm, request.ranks_per_node, config, partitions, nodes)
    return _allowed(slurm, request, share) if share.reason else share


def share_of(
    slurm: Slurm, ranks: int, config: Fields, partitions: Sequence[Fields], nodes: Sequence[Fields]
) -> Share:
    """The least share of any node that the job may get, so that it excludes none of them."""
    sizes = list(_sizes(slurm, nodes))
    whole = any(partition.get("OverSubscribe") == "EXCLUSIVE" for partition in partitions)
    if not sizes or whole or config.get("SelectType") == "select/linear":
        return Share()
    defaults = " ".join(fields.get("JobDefaults", "") for fields in (config, *partitions))
    site = dict(re.findall(r"(\w+)=([0-9]+)", defaults))

    per_gpu = _value(slurm, "cpus-per-gpu") or site.get("DefCpuPerGPU", "")
    per_task = None
    cpus = slurm.cpus_per_node or (int(per_gpu) * slurm.gpus if per_gpu.isdigit() else ranks)
    if not (slurm.cpus_per_node or per_gpu or _given(slurm, *_CPUS)):
        most = min([cpus for cpus, _ in sizes] + _setting(partitions, config, "MaxCPUsPerNode"))
        per_task = most // ranks or None
        cpus = ranks * (per_task or 1)

    memory = None
    counted = "MEMORY" in config.get("SelectTypeParameters", "").upper()
    if counted and not (slurm.memory or _given(slurm, *_MEMORY) or "DefMemPerGPU" in site):
        limits = [limit * cpus for limit in _setting(partitions, config, "MaxMemPerCPU")]
        limits += _setting(partitions, config, "MaxMemPerNode")
        memory = min([memory for _, memory in sizes] + limits)
        usual = [each * cpus for each in _setting(partitions, config, "DefMemPerCPU")]
        # Memory follows the CPUs that someone else chose, and must not become less than that.
        if not per_task and any(one >= memory for one in usual):
            memory = None
    return _explained(Share(per_task, f"{memory}M" if memory else None))


def _explained(share: Share) -> Share:
    parts = {"CPUs": share.cpus_per_task, "memory": share.memory}
    if what := " and ".join(name for name, value in parts.items() if value):
        keys = "`slurm.cpus_per_node` and `slurm.memory` override it"
        return replace(share, reason=f"The GPUs' share of a node's {what}: {keys}.")
    return Share()


def _sizes(slurm: Slurm, nodes: Sequence[Fields]) -> Iterator[tuple[int, int]]:
    """The GPUs' CPUs and megabytes, on each node that can serve the job."""
    wanted = slurm.gpus_by_type
    constraint = _value(slurm, "constraint", "C") or ""
    features = set(constraint.split("&")) if re.fullmatch(r"[\w.&-]+", constraint) else set()
    listed = None
    with debug.suppress(ValueError):
        listed = hostlist.expand(slurm.option("nodelist", "w") or "")
    hint = _value(slurm, "hint") or os.environ.get("SLURM_HINT")
    for node in nodes:
        has, name = gpus_in(node.get("Gres", "")), node.get("NodeName")
        if has.total() < slurm.gpus or any(kind and has[kind] < n for kind, n in wanted.items()):
            continue
        if name in slurm.exclude or (listed and name not in listed):
            continue
        if not features <= set(node.get("AvailableFeatures", "").split(",")):
            continue
        # Slurm hands out whole cores, and keeps some cores and memory for the system.
        threads = _number(node, "ThreadsPerCore") or 1
        cores = (_number(node, "CPUEfctv") or _number(node, "CPUTot")) // threads
        if hint in ("nomultithread", "compute_bound") or slurm.option("threads-per-core") == "1":
            threads = 1
        memory = _number(node, "RealMemory") - _number(node, "MemSpecLimit")
        yield cores * slurm.gpus // has.total() * threads, memory * slurm.gpus // has.total()


def _allowed(slurm: Slurm, request: JobRequest, share: Share) -> Share:
    """A site's limits and filters show only when it is asked. Some refuse any --mem."""
    keys = {"partition": slurm.partition, "account": slurm.account, "qos": slurm.qos}
    keys |= {"time": slurm.time, "gpus-per-node": slurm.gpus_per_node, "nodes": str(request.nodes)}
    keys["ntasks-per-node"] = "1" if slurm.cpus_per_node else str(request.ranks_per_node)
    refused = "Slurm refuses the GPUs' share of a node, so CPUs and memory are its default."
    for tried in (share, _explained(replace(share, memory=None)), Share(reason=refused)):
        cpus = slurm.cpus_per_node or tried.cpus_per_task
        asked = keys | {"cpus-per-task": cpus and str(cpus), "mem": slurm.memory or tried.memory}
        flags = [*(f"--{name}={value}" for name, value in asked.items() if value), *slurm.options]
        try:
            client.ask_once("sbatch", "--test-only", *flags, "--wrap=true", cluster=slurm.cluster)
        except NoAnswer as error:
            if error.may_pass:
                raise
        else:
            return tried
    return share  # something else is in the way, and the submission will say what


def _partitions(slurm: Slurm) -> list[Fields]:
    names = slurm.option("partition", "p") or slurm.partition or os.environ.get("SBATCH_PARTITION")
    return [
        one
        for one in _show(slurm, "partition")
        if (one.get("PartitionName") in names.split(",") if names else one.get("Default") == "YES")
    ]


def _show(slurm: Slurm, *what: str) -> list[Fields]:
    text = client.ask_once("scontrol", "--all", "--oneliner", "show", *what, cluster=slurm.cluster)
    # The first of each name, since free text such as a node's Reason comes last.
    return [dict(reversed(re.findall(r"(?:^| )(\w+)=(\S*)", line))) for line in text.splitlines()]


def _given(slurm: Slurm, *options: str) -> bool:
    return any(_value(slurm, name) is not None for name in options)


def _value(slurm: Slurm, option: str, letter: str = "") -> str | None:
    """From `options`, or else from sbatch's variable."""
    value = slurm.option(option, letter)
    return os.environ.get(f"SBATCH_{option.upper().replace('-', '_')}") if value is None else value


def _setting(partitions: Sequence[Fields], config: Fields, name: str) -> list[int]:
    """Each partition's own value, or else the cluster's."""
    return [n for one in partitions if (n := _number(one, name) or _number(config, name))]


def _number(fields: Fields, name: str) -> int:
    """0 if it is unset or UNLIMITED."""
    value = fields.get(name, "")
    return int(value) if value.isdigit() else 0
