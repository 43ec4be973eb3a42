"""What has been measured of the links between hosts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from muster.network.pathfinder import saved

Hop = tuple[str, str]  # the sender and the receiver


@dataclass(frozen=True)
class Reading:
    gb_s: float = 0.0
    latency_us: float | None = None
    error: str = ""


class Prober(Protocol):
    transport: str

    async def measure(self, hops: Sequence[Hop], seconds: float) -> dict[Hop, Reading]:
        """Run all of `hops` at once. No host sends in two of them, and none receives in two.
        Raises HostError if a host is lost."""


@dataclass
class MeasuredLink:
    """One direction of a pair. Other traffic can only slow a link, so its best reading counts."""

    gb_s: float = 0.0
    latency_us: float | None = None
    first_gb_s: float = 0.0  # taken under the same conditions as every other link's
    loaded_gb_s: float | None = None  # the lowest while other links were busy
    verdict: str = ""  # "fine" or "slow", once it has been measured alone
    error: str = ""  # why it has never carried anything


class LinkMatrix:
    def __init__(self, hosts: Sequence[str], transport: str = "") -> None:
        self.hosts = list(hosts)
        self.transport = transport
        self.links: dict[Hop, MeasuredLink] = {}
        self.peers: dict[str, set[str]] = {host: set() for host in hosts}

    def record(self, readings: Mapping[Hop, Reading]) -> None:
        """Readings that were taken at the same time."""
        for hop, reading in readings.items():
            link = self.links.get(hop) or self._add(hop, MeasuredLink(first_gb_s=reading.gb_s))
            link.gb_s = max(link.gb_s, reading.gb_s)
            link.error = "" if link.gb_s else reading.error or "nothing arrived"
            link.latency_us = _least(link.latency_us, reading.latency_us)
            if len(readings) > 1:
                link.loaded_gb_s = _least(link.loaded_gb_s, reading.gb_s)

    def both_ways(self, one: str, other: str) -> list[MeasuredLink]:
        return [self.links[hop] for hop in ((one, other), (other, one)) if hop in self.links]

    def pairs(self, hosts: Sequence[str]) -> list[Hop]:
        """The measured pairs among `hosts`, each once, in the hosts' order."""
        place = {host: index for index, host in enumerate(hosts)}
        return [
            (host, hosts[later])
            for index, host in enumerate(hosts)
            for later in sorted(place.get(peer, -1) for peer in self.peers[host])
            if later > index
        ]

    def rate(self, one: str, other: str) -> float:
        """The slower direction, since NCCL's ring runs up the ranks and gloo's runs down."""
        return min((link.gb_s for link in self.both_ways(one, other)), default=0.0)

    def rate_in_company(self, one: str, other: str) -> float:
        """The lowest while other links were busy."""
        loaded = _least(*(link.loaded_gb_s for link in self.both_ways(one, other)))
        return self.rate(one, other) if loaded is None else loaded

    def to_json(self) -> dict[str, Any]:
        place = {host: index for index, host in enumerate(self.hosts)}
        links = [
            {"from": hop[0], "to": hop[1]} | {k: rounded(v) for k, v in vars(link).items()}
            for hop, link in sorted(self.links.items(), key=lambda e: [place[h] for h in e[0]])
        ]
        return {"hosts": self.hosts, "transport": self.transport, "links": links}

    def load(self, document: Mapping[str, Any], path: Path) -> None:
        with saved.checked(path):
            self.transport = str(document["transport"])
            for entry in document["links"]:
                figures = {name: saved.figure(entry[name]) for name in ("gb_s", "first_gb_s")}
                for name in ("latency_us", "loaded_gb_s"):
                    if entry[name] is not None:
                        figures[name] = saved.figure(entry[name])
                link = MeasuredLink(
                    verdict=str(entry["verdict"]), error=str(entry["error"]), **figures
                )
                self._add((entry["from"], entry["to"]), link)

    def _add(self, hop: Hop, link: MeasuredLink) -> MeasuredLink:
        self.peers[hop[0]].add(hop[1])
        self.peers[hop[1]].add(hop[0])
        self.links[hop] = link
        return link


def rounded(value: Any) -> Any:
    return float(f"{value:.4g}") if isinstance(value, float) else value


def _least(*values: float | None) -> float | None:
    return min((value for value in values if value is not None), default=None)
