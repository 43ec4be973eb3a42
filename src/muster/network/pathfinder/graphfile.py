"""NCCL_GRAPH_FILE, as the hand-written parser in NCCL's src/graph/xml.cc and search.cc reads it.

That parser takes no `<?xml` line, no tabs, no entities and only double quotes.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from muster.core.errors import InputError
from muster.core.text import read_text

_RING = {"id": "0", "pattern": "4"}
_REQUIRED = ("crossnic", "speedintra", "speedinter", "typeintra", "typeinter", "samechannels")
_PLAIN = re.compile(r"[\w.+-]+", re.ASCII)


@dataclass(frozen=True)
class Channel:
    gpus: tuple[int, ...]  # NVML indices, in ring order
    nets: tuple[str, ...] = ()  # the adapters by which the ring enters and leaves the node


@dataclass(frozen=True)
class Graph:
    """One `<graph>`: the ring, the tree or another of NCCL's patterns."""

    attributes: dict[str, str]
    channels: tuple[Channel, ...]


def ring_graph(ring: Sequence[int], gb_s: float, like: Graph | None = None) -> Graph:
    """`like` is the ring that NCCL itself found. Its adapters and channels are kept, and each
    channel still starts at the GPU that NCCL chose to be next to its adapter."""
    if like is None:
        speed = f"{max(gb_s, 0.01):.2f}"
        values = ("0", speed, speed, "SYS", "SYS", "1")
        return Graph(_RING | dict(zip(_REQUIRED, values, strict=True)), (Channel(tuple(ring)),))
    channels = []
    for channel in like.channels:
        at = ring.index(channel.gpus[0])
        channels.append(dataclasses.replace(channel, gpus=(*ring[at:], *ring[:at])))
    same = len({channel.gpus for channel in channels}) == 1
    return Graph(like.attributes | {"samechannels": str(int(same))}, tuple(channels))


def render(graphs: Sequence[Graph]) -> str:
    lines = ['<graphs version="1">']
    for graph in graphs:
        attributes = graph.attributes | {"nchannels": str(len(graph.channels))}
        lines.append("  <graph " + " ".join(f'{k}="{v}"' for k, v in attributes.items()) + ">")
        for channel in graph.channels:
            # NCCL reads `dev` as decimal up to 2.20 and as hexadecimal since; 0x suits both.
            gpus = [f'<gpu dev="{gpu if gpu < 10 else hex(gpu)}"/>' for gpu in channel.gpus]
            nets = [f'<net dev="{net}"/>' for net in channel.nets]
            parts = (f"      {part}" for part in (*nets[:1], *gpus, *nets[1:]))
            lines += ["    <channel>", *parts, "    </channel>"]
        lines.append("  </graph>")
    return "\n".join([*lines, "</graphs>\n"])


def read_graphs(path: Path, where: str) -> list[Graph]:
    """The file's graphs, the ring first."""
    text = read_text(path, "graph file", where, limit=1 << 20)
    try:
        if "<!DOCTYPE" in text:
            raise ValueError("it has a DOCTYPE")
        root = ElementTree.fromstring(re.sub(r"^\s*<\?xml.*?\?>", "", text))
        if root.tag != "graphs" or root.get("version") != "1":
            raise ValueError('it does not start with <graphs version="1">')
        graphs = sorted(map(_graph, root.iter("graph")), key=lambda g: g.attributes["id"] != "0")
        if not graphs or graphs[0].attributes["id"] != "0" or not graphs[0].channels:
            raise ValueError('it has no ring, which is a <graph id="0"> with channels')
        members = sorted(set(graphs[0].channels[0].gpus))
        if not members or any(sorted(c.gpus) != members for c in graphs[0].channels):
            raise ValueError("the ring's channels do not each list the same GPUs once")
    except (ElementTree.ParseError, ValueError) as error:
        raise InputError(f"{path} is not an NCCL graph: {error}.", where) from None
    return graphs


def _graph(element: ElementTree.Element) -> Graph:
    if missing := [name for name in (*_RING, *_REQUIRED) if name not in element.attrib]:
        raise ValueError(f"a <graph> lacks {missing[0]}")
    channels = tuple(
        Channel(
            tuple(_device(gpu.get("dev", "")) for gpu in channel.iter("gpu")),
            tuple(net.get("dev", "") for net in channel.iter("net")),
        )
        for channel in element.iter("channel")
    )
    nets = (net for channel in channels for net in channel.nets)
    for word in (*element.attrib, *element.attrib.values(), *nets):
        if not _PLAIN.fullmatch(word):
            raise ValueError(f'NCCL cannot read the value "{word}"')
    return Graph(dict(element.attrib), channels)


def _device(text: str) -> int:
    if not re.fullmatch(r"(0x)?[0-9a-fA-F]+", text):
        raise ValueError(f'"{text}" is not the number of a GPU')
    # "10" to "15" come from an NCCL that wrote decimals, since no node has more than 16 GPUs.
    return int(text, 10 if re.fullmatch("1[0-5]", text) else 16)
