"""The variables that point the collective libraries at the chosen network, and why. Pure."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from muster.core.cluster import Network
from muster.core.defaults import Default, Defaults
from muster.core.hostlist import by_value
from muster.core.shell import quote
from muster.fleet.node import Facts
from muster.network.adapters import MANAGEMENT, Choice
from muster.network.fabric import Fabric
from muster.network.rendezvous import Rendezvous
from muster.network.settings import DECLARED, Setting, hccl_interfaces

Settings = dict[str, Setting]
OPEN_MPI = ("OMPI_MCA_btl_tcp_if_include", "OMPI_MCA_oob_tcp_if_include")
# Open MPI refuses a list of interfaces to use beside a list of those not to.
_OPEN_MPI_EXCLUDES = tuple(name.replace("include", "exclude") for name in OPEN_MPI)
_FOR_OPEN_MPI = "for Open MPI, where Muster or `run` itself starts it"
_SLINGSHOT = {
    "FI_CXI_DEFAULT_CQ_SIZE": "131072",
    "FI_CXI_DEFAULT_TX_SIZE": "2048",
    "FI_CXI_RX_MATCH_MODE": "hybrid",
    "NCCL_NET_GDR_LEVEL": "3",
    "NCCL_CROSS_NIC": "1",
}
# They name code of the host's, in place of the image's own.
_PLUGIN = re.compile(r"NCCL_\w+_PLUGIN")
_HEAD = "# From `muster net env --shell`. Source it on each host, in the job's own shell."


def foreseen(interface: str, network: Network) -> Defaults:
    """Those that need no look at the node."""
    reason = "it is one machine" if interface == "lo" else "the network that the nodes share"
    found = socket_variables([interface], Facts(), reason)
    found |= mpi_variables(Rendezvous("", (interface,)), [Facts()])
    return marked(found, network) | _declared_adapters(interface, network)


def marked(interface_defaults: Defaults, network: Network) -> Defaults:
    """As the user's own choice, if `network.interface` made it."""
    declared = bool(network.interface)
    return {name: replace(one, declared=declared) for name, one in interface_defaults.items()}


def socket_variables(interfaces: Sequence[str], facts: Facts, reason: str) -> Defaults:
    """NCCL gets all the `interfaces`, and the other libraries the first."""
    if not interfaces:
        return {}
    first = interfaces[0]
    # NCCL matches by prefix unless told otherwise, so eth1 would also select eth10.
    others = {*(entry.interface for entry in facts.addresses), *facts.link_local} - {*interfaces}
    exact = "=" * any(name.startswith(tuple(interfaces)) for name in others)
    more = "; without RDMA, NCCL also uses those that are as fast" * (len(interfaces) > 1)
    found = {
        "NCCL_SOCKET_IFNAME": Default(exact + ",".join(interfaces), reason + more),
        "GLOO_SOCKET_IFNAME": Default(first, "the same interface; Gloo would go by the hostname"),
    }
    if facts.vendor == "gaudi" and first in hccl_interfaces(facts):
        found["HCCL_SOCKET_IFNAME"] = Default(first, "the same interface, for Gaudi's HCCL")
    return found


def mpi_variables(meeting: Rendezvous, facts: Sequence[Facts]) -> Defaults:
    """They are the same on every node, because mpirun hands the first node's to all."""
    names = set(meeting.interfaces)
    if not all(names):
        return {}
    if len(names) == 1:
        name = names.pop() or ""
        default = Default(name, f"the same interface, {_FOR_OPEN_MPI}", _OPEN_MPI_EXCLUDES)
        hydra = Default(name, "the same interface, for MPICH", ("I_MPI_HYDRA_IFACE",))
        return dict.fromkeys(OPEN_MPI, default) | {"HYDRA_IFACE": hydra}
    subnets = {
        str(ipaddress.ip_network((entry.address, entry.prefix), strict=False)): None
        for own, interface in zip(facts, meeting.interfaces, strict=True)
        for entry in own.addresses
        if entry.interface == interface and ":" not in entry.address
    }
    reason = f"that interface by its subnet, since the names differ; {_FOR_OPEN_MPI}"
    default = Default(",".join(subnets), reason, _OPEN_MPI_EXCLUDES)
    return dict.fromkeys(OPEN_MPI, default) if subnets else {}


def fabric_variables(
    interface: str | None,
    facts: Facts,
    fabric: Fabric,
    choice: Choice,
    network: Network,
    contained: bool = False,
) -> Defaults:
    found = _slingshot(facts, fabric.kdreg2 and not contained) if fabric.slingshot else {}
    if fabric.has_efa:
        found["FI_PROVIDER"] = Default("efa", "EFA: it is reached through libfabric")
        if facts.vendor == "gaudi":
            found["FI_EFA_USE_DEVICE_RDMA"] = Default("1", "EFA: direct access for Gaudi")
    if network.hcas:
        return found | _declared_adapters(interface, network)
    if choice.ports:
        return found | _adapters(interface, choice)
    if found:
        return found
    if inward := [name for name, why in choice.left_out.items() if why == MANAGEMENT]:
        found["NCCL_IB_HCA"] = Default("^=" + ",".join(inward), f"each is left out: {MANAGEMENT}")
    if interface and interface != "lo":
        reason = f"TCP, since no RDMA port is usable{_left_out(choice)}"
        found["UCX_NET_DEVICES"] = Default(interface, reason)
    return found


def into_container(ours: Defaults, own: Mapping[str, Setting], facts: Facts) -> Defaults:
    """`ours`, and what the host sets by itself, which does not reach into a container. There it
    is a default too, since the image knows its own libraries better."""
    values = {name: s.value for name, s in own.items() if s.value and s.reason != DECLARED}
    plugin = values.get("NCCL_NET_PLUGIN", "")
    found = {name: one for name, one in ours.items() if values.keys().isdisjoint(one.unless)}
    if facts.vendor == "gaudi":
        reason = "Intel sets it for Gaudi's containers"
        found["OMPI_MCA_btl_vader_single_copy_mechanism"] = Default("none", reason)
    for name, value in values.items():
        needs = value if value.startswith("/") else ""
        if name == "NCCL_NET" and value.lower() not in ("ib", "socket"):
            needs = plugin  # NCCL stops if it cannot find the network of that name
            if not plugin.startswith("/"):
                continue
        if _PLUGIN.fullmatch(name) and not needs and value != "none":
            continue
        if name == "NCCL_CONF_FILE" or not (name.isascii() and name.isidentifier()):
            continue  # what that file says is among the values
        if (name, value) == ("FI_MR_CACHE_MONITOR", "kdreg2"):
            continue  # a container may lack its device, or have a libfabric that is too old
        unless = _OPEN_MPI_EXCLUDES if name in OPEN_MPI else ()
        unless = (name.replace("exclude", "include"),) if name in _OPEN_MPI_EXCLUDES else unless
        # A plugin needs the host's other libraries too, so only the user can mount it.
        mount = needs == value and value in facts.setting_files and not _PLUGIN.fullmatch(name)
        reason = f"the host sets it, in {own[name].reason}"
        found[name] = Default(value, reason, unless, needs, mount)
    return found


def _slingshot(facts: Facts, kdreg2: bool) -> Defaults:
    deadlock = "Slingshot: libfabric's default can deadlock"
    found = {
        "FI_MR_CACHE_MONITOR": Default("kdreg2" if kdreg2 else "userfaultfd", deadlock),
        "FI_CXI_DISABLE_HOST_REGISTER": Default("1", deadlock),
        "MPICH_OFI_NIC_POLICY": Default(
            "BLOCK",
            "Slingshot: this policy of Cray MPICH's also takes ranks that are not bound",
            ("MPICH_OFI_NIC_MAPPING",),
        ),
    }
    if facts.vendor == "amd":
        found["HSA_FORCE_FINE_GRAIN_PCIE"] = Default("1", "Slingshot: direct access for AMD's GPUs")
    return found | {n: Default(v, "Slingshot: for its NCCL plugin") for n, v in _SLINGSHOT.items()}


def _for_ucx(ports: Sequence[str], interface: str | None) -> Default:
    """A list of ports alone would take TCP away, which UCX_TLS or the image may leave it."""
    devices = [*ports, interface] if interface else ports
    return Default(",".join(devices), "the same ports for UCX, and the interface for its TCP")


def _declared_adapters(interface: str | None, network: Network) -> Defaults:
    if not network.hcas:
        return {}
    ports = [name if ":" in name else f"{name}:1" for name in network.hcas]
    exactly = "=" + ",".join(network.hcas)
    return {
        "NCCL_IB_HCA": Default(exactly, "`network.hcas`, matched exactly", declared=True),
        "UCX_NET_DEVICES": replace(_for_ucx(ports, interface), declared=True),
    }


def _adapters(interface: str | None, choice: Choice) -> Defaults:
    first, names = choice.ports[0], [port.name for port in choice.ports]
    reason = f"the active {first.kind} ports at {first.gbit_s:g} Gb/s{_left_out(choice)}"
    gids = [gid for port in choice.ports if port.kind == "RoCE" and (gid := port.routable_gid)]
    if gids:
        reason += f"; NCCL before 2.21 also needs NCCL_IB_GID_INDEX={gids[0].index}"
    found = {
        "NCCL_IB_HCA": Default("=" + ",".join(names), reason),
        "UCX_NET_DEVICES": _for_ucx(names, interface),
    }
    if gids and all(gid.address.version == 6 for gid in gids):
        found["NCCL_IB_ADDR_FAMILY"] = Default("AF_INET6", "RoCE: the ports have only IPv6")
    if len({gid.index for gid in gids}) == 1:
        reason = "RoCE: the v2 GID of those ports, for UCX"
        found["UCX_IB_GID_INDEX"] = Default(str(gids[0].index), reason, ("UCX_NET_DEVICES",))
    return found


def _left_out(choice: Choice) -> str:
    by_reason = by_value(choice.left_out.items())
    return "".join(f"; not {', '.join(names)}: {why}" for why, names in by_reason.items())


def env_script(hosts: Mapping[str, Settings], hostnames: Mapping[str, str]) -> str:
    """One env.sh for all. `hostnames` is what `uname -n` says on each. What they share is first."""
    first = next(iter(hosts.values()), {})
    common = {
        name: setting
        for name, setting in first.items()
        if all(name in own and own[name].value == setting.value for own in hosts.values())
    }
    ours: dict[str, set[str]] = {}
    for own in hosts.values():
        for name, setting in own.items():
            ours.setdefault(name, {""}).update([setting.value or ""] if setting.yields_to else [])
    groups: dict[tuple[str, ...], list[str]] = {}
    for host, own in hosts.items():
        lines = _exports({name: own[name] for name in own if name not in common}, ours)
        groups.setdefault(tuple(lines), []).extend([host, hostnames[host]])
    lines = [_HEAD, *_exports(common, ours)]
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


def _exports(settings: Settings, ours: Mapping[str, set[str]]) -> list[str]:
    """`ours` are the script's own values. They are nobody's choice: srun brings the first host's
    to the others."""
    lines = []
    for name, setting in settings.items():
        if name.isascii() and name.isidentifier():
            lines.append("# " + " ".join(setting.reason.split()))
            value = setting.value
            line = f"unset {name}" if value is None else f"export {name}={quote(value)}"
            for other in reversed(setting.yields_to):
                free = "|".join(map(quote, sorted(ours.get(other, {""}))))
                line = f"case ${{{other}-}} in {free}) {line};; esac"
            lines.append(line)
    return lines
