"""A network made of numbers, for the cases that are too large or too many for the lab."""

import asyncio
import collections
import random

from muster.core.errors import HostError
from muster.network.pathfinder.finder import Finder, Settings
from muster.network.pathfinder.matrix import LinkMatrix, Reading
from muster.network.pathfinder.search import hops


class Network:
    """Links carry 10 GB/s. Hops that leave or enter one rack at once share its uplink equally."""

    transport = "simulated"

    def __init__(self, count, seed=0, noise=0.03):
        self.hosts = [f"h{number}" for number in range(count)]
        self.chance = random.Random(seed)
        self.noise = noise
        self.pairs = {}  # rates by frozenset, or by (sender, receiver) for one direction
        self.slow_hosts = {}
        self.racks, self.uplink = {}, 0.0
        self.dies = None  # a host, and after how many measurements
        self.measured = []

    def slow_pairs(self, count, rate=1.0):
        while len(self.pairs) < count:
            self.pairs[frozenset(self.chance.sample(self.hosts, 2))] = rate
        return set(self.pairs)

    def alternate_racks(self, racks, uplink):
        self.racks = {host: index % racks for index, host in enumerate(self.hosts)}
        self.uplink = uplink

    def crossings(self, ring):
        return sum(self.racks[one] != self.racks[other] for one, other in hops(ring))

    async def measure(self, wanted, seconds):
        for side in (0, 1):
            assert len({hop[side] for hop in wanted}) == len(wanted)
        if self.dies and len(self.measured) >= self.dies[1] and self.dies[0] in sum(wanted, ()):
            raise HostError(self.dies[0], "was lost")
        self.measured.append(list(wanted))
        cables = {hop: self._uplinks(*hop) for hop in wanted}
        load = collections.Counter(cable for used in cables.values() for cable in used)
        readings = {}
        for hop in wanted:
            own = self.pairs.get(hop, self.pairs.get(frozenset(hop), 10.0))
            ends = (self.slow_hosts.get(host, own) for host in hop)
            rate = min(own, *ends, *(self.uplink / load[cable] for cable in cables[hop]))
            rate *= max(0.05, 1 - abs(self.chance.gauss(0, self.noise)))
            readings[hop] = Reading(rate, 5.0) if rate else Reading(error="timed out")
        return readings

    def _uplinks(self, sender, receiver):
        one, other = self.racks.get(sender), self.racks.get(receiver)
        return [] if one == other else [("out", one), ("in", other)]

    def find(self, matrix=None, **settings):
        """The document that `muster net path` would save."""
        matrix = matrix or LinkMatrix(self.hosts, self.transport)
        return asyncio.run(Finder(matrix, self, Settings(**settings)).find()) | matrix.to_json()


def planted_ring(count, chance, others=None):
    """Rates for the search, and their best ring's slowest hop. Each node has `others` random
    links beside the ring's, or one to every node. Some are faster than the ring's own."""
    ring = chance.sample(range(count), count)
    rates = [{} for _ in ring]
    for one in range(count):
        for other in range(one) if others is None else chance.sample(range(count), others // 2):
            if other != one:
                decoy = chance.random() < 2 / (others or count)
                rates[one][other] = rates[other][one] = chance.uniform(*[(1, 9), (10, 12)][decoy])
    for one, other in hops(ring):
        rates[one][other] = rates[other][one] = chance.uniform(10, 12)
    return rates, min(rates[one][other] for one, other in hops(ring))
