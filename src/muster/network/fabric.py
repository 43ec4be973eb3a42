"""A node's RDMA ports, and its accelerators as the PCI bus shows them."""

from __future__ import annotations

import ipaddress
from dataclasses import dataclass, field

from muster.agent.probes import fabric
from muster.core.codec import from_plain
from muster.fleet.node import Node


@dataclass(frozen=True)
class Place:
    bridges: tuple[str, ...] = ()  # from the CPU's root port down
    numa: int | None = None


@dataclass(frozen=True)
class Gid:
    index: int
    gid: str
    kind: str = ""
    interface: str = ""

    @property
    def address(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
        six = ipaddress.IPv6Address(self.gid)
        return six.ipv4_mapped or six


@dataclass(frozen=True)
class Port:
    adapter: str
    number: str = "1"
    state: str = "ACTIVE"  # empty if it could not be read
    physical: str = "LinkUp"
    gbit_s: float = 0.0
    link: str = "InfiniBand"
    manager: str = ""  # the subnet manager's address
    gids: tuple[Gid, ...] = ()
    mtu: int | None = None  # of a RoCE port's interface
    driver: str = ""
    firmware: str = ""
    place: Place = field(default_factory=Place)
    errors: dict[str, int] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.adapter}:{self.number}"

    @property
    def active(self) -> bool:
        return self.state == "ACTIVE"

    @property
    def kind(self) -> str:
        if self.driver == "efa":
            return "EFA"
        if self.driver.startswith("habanalabs") or self.adapter.startswith(("hbl_", "hlib_")):
            return "Gaudi"
        return "RoCE" if self.link == "Ethernet" else self.link

    @property
    def routable_gid(self) -> Gid | None:
        """The RoCE v2 entry that can cross a router, with IPv4 first."""
        usable = (g for g in self.gids if "v2" in g.kind and not g.address.is_link_local)
        return min(usable, key=lambda gid: gid.address.version, default=None)


@dataclass(frozen=True)
class PciGpu:
    vendor: str
    bus: str
    place: Place = field(default_factory=Place)
    width: int | None = None
    max_width: int | None = None
    ras: str = ""  # amdgpu's error counts


@dataclass(frozen=True)
class Fabric:
    ports: tuple[Port, ...] = ()
    gpus: tuple[PciGpu, ...] = ()
    nvswitches: int = 0
    slingshot: int = 0
    kdreg2: bool = False
    peer_memory: bool = False
    open_driver: bool = False  # NVIDIA's open kernel modules, which have DMA-BUF

    @property
    def verbs_ports(self) -> list[Port]:
        """Those that NCCL_IB_HCA can name."""
        return [port for port in self.ports if port.kind not in ("EFA", "Gaudi")]


async def read_fabric(node: Node, counters: bool = False) -> Fabric:
    return from_plain(Fabric, await node.call(fabric.describe, counters=counters))
