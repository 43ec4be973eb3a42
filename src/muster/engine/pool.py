"""Choosing a run's hosts from a cluster, and passing over those that cannot serve."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from fractions import Fraction

from muster.core.cluster import Host
from muster.core.errors import HostError
from muster.core.manifest import Manifest, Run
from muster.core.text import count
from muster.engine.admission import Admission, find_cut_off
from muster.engine.domains import in_one_domain
from muster.engine.fence import Fence
from muster.engine.head_start import Admit, HeadStart
from muster.engine.packing import Full, Packing, narrowed
from muster.fleet.fleet import Fleet, fan_out, sort_out
from muster.fleet.node import Node
from muster.launch.devices import Share
from muster.network.pathfinder.order import arrange
from muster.network.plan import NetworkPlanner

# A sweep should not wait for a dead host at every run, nor give up on one that has rebooted.
_RETRY_AFTER = 30.0


class Shortage(Exception):
    """Too few hosts can serve."""

    def __init__(self, errors: Sequence[HostError], wanted: int, found: int) -> None:
        super().__init__(f"the run needs {count(wanted, 'node')}, and only {found:,} can be had.")
        self.errors = errors


class Pool:
    """Its last methods are for `OnDemandPool`, and do nothing where the hosts are there to stay."""

    def __init__(self, fleet: Fleet, manifest: Manifest, note: Callable[[str], None]) -> None:
        self.fleet = fleet
        self._once = functools.cache(note)  # which says each thing once
        self.network = NetworkPlanner(fleet.cluster.network, self._once)
        self.fence = Fence(self._connect)
        self.packing = Packing(fleet.cluster, manifest.parallel)
        self._admission = Admission(
            fleet.cluster, self._once, manifest.name, manifest.wait, self.packing.in_use
        )
        self._note = note
        self._down: dict[str, tuple[float, HostError]] = {}  # and until when
        self._aside: set[str] = set()
        self._busy: set[str] = set()
        self._claimed: dict[str, Node] = {}
        barred = fleet.cluster.quarantined
        for name, why in barred.items():
            advice = f"Use -x {name} to run on fewer hosts, or `muster nodes --release {name}`."
            self.mark_down(HostError(name, f"is in quarantine: {why}", advice, "environment"), True)
        self._room = sum(host.name not in barred for host in fleet.cluster.hosts) - manifest.spares
        self._reserved: dict[str, Fraction] = {}  # nodes, by run
        self._returns = 0  # how often nodes were given back
        self._choosing = asyncio.Lock()
        self._early = HeadStart()
        self._freed = asyncio.Event()

    async def accelerators(self, nodes: int) -> int | None:
        """The most that any of the first `nodes` usable hosts has; None if none can be reached."""
        found, _ = await self._gather(self._lineup(nodes, ()), nodes, self._connect)
        most = max((node.facts.accelerators for node in found), default=None)
        self._admission.sees_accelerators = most != 0
        return most

    async def reserve(self, run: Run) -> None:
        """Wait until `run` fits beside the runs in progress, with the spares still held back."""
        if self.packing.packs(run) and not self.packing.has_counted:

            async def counted(host: Host) -> Node:
                return await self.packing.count(await self._connect(host))

            await self._gather(list(self.fleet.cluster.hosts), 1, counted)
        size = run.all_nodes * self.packing.part_of_node(run)
        while self._reserved and sum(self._reserved.values()) + size > self._room:
            await self._next_change()
        self._reserved[run.id] = size

    def unreserve(self, run: Run) -> None:
        del self._reserved[run.id]
        self._freed.set()

    async def take(self, run: Run, before: Sequence[str] = ()) -> list[Node]:
        """Checked nodes for `run`, in rank order, until `give_back`. `before` are the hosts of its
        last attempt, which keep their places. Raises Shortage."""
        shares: dict[str, Share] = {}
        cut_off: dict[str, HostError] = {}
        async with self._turn(run, before, shares) as suitable:
            while True:
                returns, hosts = self._returns, self._open_to(run, run.all_nodes, before)
                hosts = hosts if before else self._early.ordered(run, hosts)
                lineup = [host for host in hosts if host.name not in cut_off]
                nodes, errors = await self._gather_apart(lineup, run.all_nodes, suitable, before)
                others = len(lineup) - len(nodes) - len(errors)
                errors += cut_off.values()
                if len(nodes) == run.all_nodes:
                    if not self.fleet.cluster.network.order:
                        tried = {*(n.name for n in nodes), *(e.host for e in errors), *self._aside}
                        rest = [host for host in lineup if host.name not in tried]
                        domains = self._admission.domains
                        nodes = await in_one_domain(nodes, rest, suitable, domains, before)
                    nodes = self._in_rank_order(nodes, before)
                    choice = others or cut_off
                    if choice and await find_cut_off(nodes, run, self.network, cut_off):
                        continue
                    break
                cut_off.clear()
                # Two experiments that wait must not each hold half of the hosts.
                await self._early.give_up()
                await self._release_idle()
                if returns != self._returns:
                    continue
                if self._busy or self.packing:
                    await self._next_change()
                elif not await self._admission.wait(run, len(nodes), errors):
                    raise Shortage(errors, run.all_nodes, len(nodes))
            for error in cut_off.values():
                self.mark_down(error)
            own = {node.name: shares[node.name] for node in nodes if node.name in shares}
            self.packing.assign(run, own)
            self._busy.update(node.name for node in nodes if node.name not in own)
            await self._release_idle()
        for error in (error for error in errors if not isinstance(error, Full)):
            if error.host not in {*self._aside, *self.fleet.cluster.quarantined}:
                self._once(f"Passed over: {error}")
        for name in self._aside.intersection(node.name for node in nodes):
            self._once(f"{name} is used again: it passes the checks, and no other host is free.")
        self._admission.chosen(nodes, run)
        if own:
            self._once("Runs share nodes, and each sees one accelerator for each of its ranks.")
        return nodes

    @contextlib.asynccontextmanager
    async def _turn(
        self, run: Run, before: Sequence[str], shares: dict[str, Share]
    ) -> AsyncIterator[Admit]:
        """The run's turn to choose. Gives what checks a host for it."""
        admit = functools.partial(self._suitable, run, shares)
        # These choices depend on what the runs before it take.
        open_choice = before or self.packing.packs(run) or self.fleet.cluster.network.order
        likely = [] if open_choice else self._open_to(run, run.all_nodes, ())
        with self._early.begun(run, likely, admit), self._logging_in(run):
            async with self._choosing:
                with self._early.turn():
                    yield functools.partial(self._early.finish, run, admit)

    @contextlib.contextmanager
    def _logging_in(self, run: Run) -> Iterator[None]:
        """A packed run's devices depend on the runs before it, but its hosts can be foreseen."""
        if not self.packing.packs(run):
            yield
            return
        earlier = itertools.takewhile(lambda one: one != run.id, self._reserved)
        first = int(sum(self._reserved[one] for one in earlier))
        own = self._lineup(run.all_nodes, ())[first : first + run.all_nodes]
        logins = asyncio.ensure_future(fan_out(map(self._connect, own)))
        try:
            yield
        finally:
            logins.cancel()

    async def has_spare(self, run: Run) -> bool:
        """Whether a free host could take the place of one of the run's."""
        if self._choosing.locked():  # another run waits for hosts, or is about to take them
            return False
        async with self._choosing:
            barred = {*self._aside, *self.packing.shares_of(run)}
            free = [host for host in self._open_to(run, 1, ()) if host.name not in barred]
            admit = functools.partial(self._suitable, run, {})
            # Of two admissions of a host at once, one that fails would give up the other's claim.
            with self._early.turn():
                alone = functools.partial(self._early.finish, run, admit)
                found, _ = await self._gather(free, 1, alone)
                await self._release_idle()
        return bool(found)

    async def spares(self, most: int) -> list[Node]:
        """The free hosts that would be taken first. They are not checked, and not claimed."""
        free = (
            [h for h in self._lineup(most, ()) if not self.packing.in_use(h.name)] if most else []
        )
        return (await self._gather(free, most, self._connect))[0]

    async def _suitable(self, run: Run, shares: dict[str, Share], host: Host) -> Node:
        """`shares` gets the run's part of the node, if it is not to have all of it."""
        node = self._claimed[host.name] = await self._connect(host)
        share = await self.packing.choose(node, run) if self.packing.packs(run) else None
        await self._admission.admit(node, narrowed(run, share))
        shares.update({host.name: share} if share else {})
        return node

    def give_back(self, nodes: Sequence[Node], run: Run) -> None:
        self._returns += 1
        self.packing.release(run)
        self._busy.difference_update(node.name for node in nodes)
        self._freed.set()

    def lost(self, node: Node) -> None:
        if node.silent and node.lost:
            self.mark_down(node.lost)
        self.fence.lost(node)

    def mark_down(self, error: HostError, for_good: bool = False) -> None:
        self._down[error.host] = math.inf if for_good else time.monotonic() + _RETRY_AFTER, error

    def clear_down(self, names: Sequence[str]) -> None:
        """These hosts were lost through no fault of theirs, so try them again at once."""
        for name in names:
            self._down.pop(name, None)

    def set_aside(self, name: str) -> None:
        """For the rest of the experiment, this host is the last choice."""
        if name not in self._aside and len(self.fleet.cluster.hosts) > 1:
            self._aside.add(name)
            self._note(f"{name} is set aside for the rest of the experiment.")

    def _open_to(self, run: Run, wanted: int, before: Sequence[str]) -> list[Host]:
        packs = self.packing.packs(run)
        return [h for h in self._lineup(wanted, before) if packs or not self.packing.in_use(h.name)]

    def _lineup(self, wanted: int, before: Sequence[str]) -> list[Host]:
        cluster, kept = self.fleet.cluster, set(before)
        free = {host.name: host for host in cluster.hosts if host.name not in self._busy}
        doubtful = [name for name in free if name in self._aside or name in self._down]
        sound = [name for name in free if name not in self._aside and name not in self._down]
        # A node that is partly in use is filled first, which leaves whole ones for larger runs.
        names = sorted(
            arrange(cluster.network.order, sound, wanted),
            key=lambda name: (name not in kept, not self.packing.in_use(name)),
        )
        return [free[name] for name in names + sorted(doubtful, key=self._aside.__contains__)]

    def _in_rank_order(self, nodes: list[Node], before: Sequence[str]) -> list[Node]:
        by_name = {node.name: node for node in nodes}
        names = [host.name for host in self.fleet.cluster.hosts if host.name in by_name]
        if order := self.fleet.cluster.network.order:
            names = arrange(order, names)
        elif len(before) == len(names):
            kept = set(before)
            new = (name for name in names if name not in kept)
            names = [name if name in by_name else next(new) for name in before]
        return [by_name[name] for name in names]

    async def _gather_apart(
        self,
        lineup: list[Host],
        wanted: int,
        attempt: Callable[[Host], Awaitable[Node]],
        before: Sequence[str],
    ) -> tuple[list[Node], list[HostError]]:
        """As `_gather`. Hosts that another experiment uses come just before the doubtful ones."""
        used: list[Node] = []

        async def alone(host: Host) -> Node:
            node = await attempt(host)
            if await self._admission.is_alone(node) or host.name in before:
                return node
            used.append(node)
            raise Full(host.name)

        doubtful = [host for host in lineup if host.name in self._aside or host.name in self._down]
        last_choice = set(doubtful)
        sound = [host for host in lineup if host not in last_choice]
        nodes, errors = await self._gather(sound, wanted, alone)
        shared = {node.name for node in used}
        errors = [error for error in errors if error.host not in shared]
        nodes += used[: wanted - len(nodes)]
        last, more = await self._gather(doubtful, wanted - len(nodes), attempt)
        return nodes + last, errors + more

    async def _gather(
        self, waiting: list[Host], wanted: int, attempt: Callable[[Host], Awaitable[Node]]
    ) -> tuple[list[Node], list[HostError]]:
        nodes: list[Node] = []
        errors: list[HostError] = []
        while waiting and (missing := wanted - len(nodes)):
            batch, waiting = waiting[:missing], waiting[missing:]
            found, refused = sort_out(await fan_out(map(attempt, batch)))
            nodes += found
            errors += refused.values()
        errors += [self._down[host.name][1] for host in waiting if host.name in self._down]
        return nodes, errors

    async def _connect(self, host: Host) -> Node:
        if host.name in self._down:
            until, error = self._down[host.name]
            if time.monotonic() < until:
                raise error
            del self._down[host.name]
        try:
            return await self.fleet.connect(host)
        except HostError as error:
            self.mark_down(error)
            raise

    async def _release_idle(self) -> None:
        idle = [
            name for name in self._claimed if name not in self._busy and name not in self._early
        ]
        nodes = [self._claimed[name] for name in idle]
        for name in (name for name in idle if not self.packing.in_use(name)):
            del self._claimed[name]
        await self._admission.release(nodes)

    async def _next_change(self) -> None:
        self._freed.clear()
        await self._freed.wait()

    @property
    def is_taken(self) -> bool:
        """Whether the next run needs a pool of its own."""
        return False

    @property
    def is_asking(self) -> bool:
        """Whether its run is still without nodes."""
        return self.is_taken and not self._busy

    async def end_earlier(self, hosts: Sequence[Host]) -> None:
        """Make sure that nothing runs on these nodes of an earlier command. Raises HostError."""

    async def taken_away(self, nodes: Sequence[Node]) -> HostError | None:
        """After a job: what the platform did to one of its nodes, which is then the cause."""
        return None

    async def release_if_idle(self) -> None:
        """No run is about to use it."""
