"""The whole measurement: rounds of pairs, the suspects alone, and then the rings."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from muster.core.errors import HostError
from muster.core.text import count
from muster.network.pathfinder import schedule
from muster.network.pathfinder.groups import fast_groups
from muster.network.pathfinder.matrix import Hop, LinkMatrix, Prober, Reading, rounded
from muster.network.pathfinder.suspects import Suspects, limits
from muster.network.pathfinder.trials import Chooser, RingChoice


@dataclass(frozen=True)
class Settings:
    seconds: float = 0.25  # of one transfer
    budget: float = 300.0
    rounds: int = schedule.MOST_ROUNDS
    best: int | None = None  # how many hosts the ring has; None for all


class Finder:
    """Each stage skips what the matrix already holds, so it can be interrupted anywhere."""

    def __init__(
        self,
        matrix: LinkMatrix,
        prober: Prober,
        settings: Settings,
        note: Callable[[str], None] = lambda message: None,
        save: Callable[[], None] = lambda: None,
    ) -> None:
        self._matrix, self._prober, self._settings = matrix, prober, settings
        self._note, self._save = note, save
        self._began = time.monotonic()
        self._trials, self._trial_seconds = 0, 0.0
        self.unusable: dict[str, str] = {}  # hosts, and why

    async def find(self) -> dict[str, Any]:
        """The result, as the saved file and --json have them."""
        while True:
            try:
                return await self._find()
            except HostError as error:
                if error.host not in self._hosts:
                    raise
                self._note(f"Going on without {error.host}, which {error.problem}.")
                self.unusable[error.host] = error.problem

    @property
    def _hosts(self) -> list[str]:
        return [host for host in self._matrix.hosts if host not in self.unusable]

    async def _find(self) -> dict[str, Any]:
        matrix = self._matrix
        await self._measure_pairs()
        norm = limits(matrix)
        suspects = Suspects(matrix, self._hosts, norm)
        if waiting := suspects.waiting():
            self._note(f"Measuring suspects alone: {count(len(waiting), 'pair')}.")
            await suspects.check(waiting, self._alone, lambda: self._within(0.8))
        broken = suspects.faults().broken_links
        self._leave_out_isolated()

        hosts = self._hosts
        suspects = Suspects(matrix, hosts, norm)
        faults = suspects.faults()
        groups = fast_groups(matrix, hosts)
        size = min(self._settings.best or len(hosts), len(hosts))
        if len(hosts) <= 2 or size == 1:
            rate = matrix.rate(*hosts) if size == 2 else None
            usable = sorted(hosts, key=faults.slow_hosts.__contains__)
            choice = RingChoice(tuple(usable[:size]), usable[:size] == hosts[:size], *[rate] * 4)
        else:
            self._note("Trying rings, with all their hops at once.")
            chooser = Chooser(matrix, hosts, norm, faults, groups, self._together)
            sampled = set(matrix.pairs(hosts))
            choice = await chooser.choose(size, lambda: self._within(1.0))
            # In a large fleet, a ring may have met a fault on a pair outside the sample.
            if met := [pair for pair in suspects.waiting() if pair not in sampled]:
                await suspects.check(met, self._alone, lambda: self._within(1.0))
                faults = suspects.faults()
                broken = list(dict.fromkeys([*broken, *faults.broken_links]))
        return {
            **{name: rounded(value) for name, value in vars(choice).items()},
            **vars(faults),
            "broken_links": broken,
            "groups": groups,
            "unusable_hosts": self.unusable,
            "typical_gb_s": rounded(norm.typical),
            "slow_below_gb_s": rounded(norm.slow_below),
            "pairs_measured": len(matrix.pairs(matrix.hosts)),
            "ring_trials": self._trials,
            "ring_trial_seconds": round(self._trial_seconds, 2),
            "seconds": round(time.monotonic() - self._began, 2),
        }

    async def _measure_pairs(self) -> None:
        plan = schedule.rounds(self._matrix.hosts, self._settings.rounds)
        present, told = set(self._hosts), time.monotonic()
        for number, pairs in enumerate(plan):
            if number >= 2 and not self._within(0.6):
                self._note(f"The budget allows {number} of the {len(plan)} rounds.")
                return
            for hops in (pairs, [pair[::-1] for pair in pairs]):
                new = [h for h in hops if h not in self._matrix.links and present.issuperset(h)]
                if new:
                    await self._measure(new, self._settings.seconds)
            if time.monotonic() > told + 5:
                told = time.monotonic()
                self._note(f"Round {number + 1} of {len(plan)} is done.")

    def _leave_out_isolated(self) -> None:
        hosts = self._hosts
        linked = {h for pair in self._matrix.pairs(hosts) if self._matrix.rate(*pair) for h in pair}
        for host in hosts if linked else ():
            if host not in linked and self._matrix.peers[host].intersection(hosts):
                self.unusable[host] = "has no working link to any other host"

    async def _alone(self, hop: Hop) -> Reading:
        return (await self._measure([hop], self._settings.seconds))[hop]

    async def _together(self, hops: Sequence[Hop]) -> dict[Hop, Reading]:
        began = time.monotonic()
        # Longer, because streams that share a link need time to settle on their shares.
        readings = await self._measure(hops, 2 * self._settings.seconds)
        self._trials += 1
        self._trial_seconds += time.monotonic() - began
        return readings

    async def _measure(self, hops: Sequence[Hop], seconds: float) -> dict[Hop, Reading]:
        readings = await self._prober.measure(hops, seconds)
        self._matrix.record(readings)
        self._save()
        return readings

    def _within(self, share: float) -> bool:
        return time.monotonic() - self._began < share * self._settings.budget
