"""Finding a bad host by trying hosts in pairs: which pairs to try, and who is to blame.

Each host is tried only with its neighbours in a ring, so the work grows linearly.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from muster.fleet.fleet import on_all
from muster.fleet.node import Node
from muster.network.listeners import listening

Pair = tuple[Node, Node]  # from, to


def neighbours(nodes: Sequence[Node], reach: int = 1) -> list[Pair]:
    """Both ways, with the `reach` nearest on each side of a ring."""
    steps = ((at, at + step) for step in range(1, reach + 1) for at in range(len(nodes)))
    ends = ((nodes[one], nodes[other % len(nodes)]) for one, other in steps)
    pairs = (pair for a, b in ends for pair in ((a, b), (b, a)))
    return list(dict.fromkeys(pair for pair in pairs if pair[0] is not pair[1]))


def rounds(nodes: Sequence[Node]) -> list[list[Pair]]:
    """The ring's pairs, in at most three rounds in which no host has two partners."""
    if len(nodes) < 3:
        return [[(nodes[0], nodes[-1])]] if nodes else []
    ring = list(zip(nodes, [*nodes[1:], nodes[0]], strict=True))
    last = [ring.pop()] if len(ring) % 2 else []
    return [pairs for pairs in (ring[::2], ring[1::2], last) if pairs]


def blame(tried: Collection[Pair], failed: Collection[Pair]) -> dict[Node, list[Pair]]:
    """Each failure goes to the end that fails more consistently, and in doubt to the far end.
    So a bad host gets all of its pairs, and a link that is bad both ways gives one to each end."""
    sent, received = Counter(a for a, _ in tried), Counter(b for _, b in tried)
    unsent, unreceived = Counter(a for a, _ in failed), Counter(b for _, b in failed)
    blamed: dict[Node, list[Pair]] = {}
    for a, b in failed:
        culprit = a if unsent[a] / sent[a] > unreceived[b] / received[b] else b
        blamed.setdefault(culprit, []).append((a, b))
    return blamed


async def refused_connections(addresses: Mapping[Node, str]) -> dict[Node, dict[Pair, str]]:
    """Try TCP between neighbours. Gives each host that is to blame, with its pairs and what went
    wrong in each. Raises HostError."""
    nodes, pairs = list(addresses), neighbours(list(addresses), reach=2)
    async with listening(nodes) as started:
        listeners = dict(zip(nodes, started, strict=True))
        probes = await on_all(listeners[b].reached_from(a, [addresses[b]]) for a, b in pairs)
    failed = {
        (a, b): f"{addresses[b]} port {listeners[b].port}: {error}"
        for (a, b), probe in zip(pairs, probes, strict=True)
        if (error := probe[addresses[b]].get("error"))
    }
    return {
        node: {pair: failed[pair] for pair in own} for node, own in blame(pairs, failed).items()
    }
