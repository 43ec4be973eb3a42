"""Takes a Manifest's runs to their records."""

from __future__ import annotations

import asyncio
import contextlib
import math
import signal
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from muster import backends
from muster.agent.job import control as job
from muster.core import lifecycle
from muster.core.manifest import Manifest, Run
from muster.core.mask import Mask
from muster.core.observer import Observer
from muster.core.record import RunRecord
from muster.engine import takeover
from muster.engine.context import Context
from muster.engine.failure_analysis import live_stacks
from muster.engine.inputs.outputs import HEARTBEAT
from muster.engine.pool import Pool
from muster.engine.pools import Pools
from muster.engine.prerequisites import Prerequisites
from muster.engine.recheck import Recheck
from muster.engine.resume import (
    ANEW,
    SETTLED,
    Plan,
    Planned,
    announce,
    is_first_try,
    look_up,
    settle,
)
from muster.engine.retry_loop import RetryLoop, Review
from muster.engine.same_failure import reason_to_stop
from muster.engine.trials import laggards
from muster.fleet.fleet import Fleet, fan_out
from muster.results.evaluation import evaluate
from muster.results.tables import write_results
from muster.store.files import Store


class Controller(contextlib.AsyncExitStack):
    """Use it with `async with`, while the store is claimed. `records` is always up to date."""

    def __init__(self, store: Store, observer: Observer, review: Review | None = None) -> None:
        super().__init__()
        self.records: list[RunRecord] = []
        self._store = store
        self._observer = observer
        self._review = review
        self._pools = self.push_async_exit(Pools(observer.note))
        self._drivers: dict[RetryLoop, asyncio.Task[object] | None] = {}
        self._waiting: deque[Planned] = deque()
        self._dropped: set[str] = set()  # the runs that were cancelled one by one
        self._behind: dict[str, str] = {}  # why, for those of them that are trials to stop
        self._news = asyncio.Event()  # a run has ended, or more are waiting
        self._adding = asyncio.Lock()
        self.context: Context | None = None  # while runs can be added
        # Gives the runs whose like failures stop the sweep. None where it is to go on in any case.
        self._first_runs: Callable[[], Iterable[RunRecord]] | None = None
        self._ending = False
        self._next_table = 0.0
        self._writing = asyncio.Lock()

    async def count_accelerators(self, manifest: Manifest) -> tuple[int, ...]:
        """The number on each node, for each cluster that has runs which depend on it."""
        counts = list(manifest.accelerators)
        for index, cluster in enumerate(manifest.clusters):
            sizes = [
                run.nodes for run in manifest.runs if run.cluster == index and run.per_accelerator
            ]
            if not sizes:
                continue
            found = await (await self._pools.get(manifest, index)).accelerators(max(sizes))
            if found is None and (last := self._store.load_manifest()):
                # With the hosts out of reach, the finished runs are still known by their old shape.
                known = dict(
                    zip((c.identity for c in last.clusters), last.accelerators, strict=False)
                )
                found = known.get(cluster.identity)
            counts[index] = counts[index] if found is None else found
        return tuple(counts)

    async def execute(
        self,
        context: Context,
        fresh: bool = False,
        keep: bool = False,
        first_runs: Callable[[], Iterable[RunRecord]] | None = None,
        peers: Sequence[Run] = (),
    ) -> None:
        """When cancelled, it ends the runs in progress, records that, and starts no other.
        `first_runs` and `peers` are for a batch job, whose sweep has the runs of other jobs too."""
        manifest = context.manifest
        for index, cluster in enumerate(manifest.clusters):
            if backends.allocation_of(cluster).on_demand:  # which is checked before all else
                await self._pools.get(manifest, index)
        planned = await self._plan(context, fresh, keep)
        to_run = [one for one in planned if one.plan not in SETTLED]
        if manifest.spares:
            for index in sorted(
                {r.cluster for one in to_run if not (r := one.record.run).node_image}
            ):
                await self._pools.require_shared_storage(context, index)
        self.records = [one.record for one in planned]
        await asyncio.to_thread(self._resume, context, planned, manifest)
        announce(planned, self._store, self._observer)
        await self._write_table()

        self._first_runs = first_runs
        if not self._review and is_first_try(planned):
            self._first_runs = lambda: self.records
        self._waiting.extend(to_run)
        self.context = context
        tasks: set[asyncio.Task[None]] = set()
        beating = asyncio.create_task(_beat(context))
        judging = asyncio.create_task(self._stop_laggards(context, peers))
        try:
            await self._work_off(context, tasks)
        finally:
            self.context = None
            beating.cancel()
            judging.cancel()
            with context.code_sync.staging:
                await _wind_down(tasks)
            await context.code_sync.untouched.remove()

    async def add(self, more: Context, whole: Manifest, keep: bool) -> bool:
        """Take the runs of `more` into the sweep, which is then `whole`. False if it is too late.
        Raises InputError."""
        async with self._adding:
            try:
                if not self.context:
                    return False
                planned = await self._plan(more, fresh=False, keep=keep)
                if not self.context:
                    return False
                self.context.frozen.update(more.frozen)
                new = {one.record.id: one.record for one in planned}
                self.records = [new.pop(r.id, r) for r in self.records] + list(new.values())
                await asyncio.to_thread(self._resume, more, planned, whole)
                announce(planned, self._store, self._observer)
                self._first_runs = None
                self._dropped -= more.manifest.chosen
                self._waiting.extend(one for one in planned if one.plan not in SETTLED)
                await self._write_table()
                return True
            finally:
                self._news.set()

    async def drop(self, run_id: str) -> None:
        """Cancel one run, which may be yet to start. The others go on."""
        if run_id in self._dropped:
            return
        self._dropped.add(run_id)
        for driver, task in self._drivers.items():
            if task and driver.record.id == run_id:
                task.cancel()
        for one in [one for one in self._waiting if one.record.id == run_id]:
            self._waiting.remove(one)
            await self._pass_over([one], "")

    async def _stop_laggards(self, context: Context, peers: Sequence[Run]) -> None:
        def running() -> list[RunRecord]:
            return [driver.record for driver in self._drivers if driver.attempt.running]

        async for run_id, why in laggards(context, running, lambda: self.records, peers):
            if run_id not in self._dropped and any(record.id == run_id for record in running()):
                self._behind[run_id] = why
                await self.drop(run_id)

    async def _work_off(self, context: Context, tasks: set[asyncio.Task[None]]) -> None:
        manifest = context.manifest
        most = (manifest.at_once or math.inf) if manifest.parallel else 1
        while tasks or self._adding.locked() or (self._waiting and not self._ending):
            self._news.clear()
            if self._waiting and len(tasks) < most and not self._ending:
                await self._start_next(context, tasks)
            else:
                if not self._waiting:
                    await self._pools.release_idle()
                await self._news.wait()
            _reap(tasks)

    async def _start_next(self, context: Context, tasks: set[asyncio.Task[None]]) -> None:
        one = self._waiting[0]
        pool = await self._pools.reserve(context.manifest, one.record.run)
        _reap(tasks)
        if self._first_runs:
            allowed = context.manifest.allow_failure
            if why := await asyncio.to_thread(reason_to_stop, self._first_runs(), allowed):
                self._observer.note(why)
                rest, self._waiting = list(self._waiting), deque()
                await self._pass_over(rest, "Not started, since the first runs all failed alike.")
        if self._ending or not self._waiting or self._waiting[0] is not one:
            pool.unreserve(one.record.run)
            return
        task = asyncio.create_task(self._run(context, pool, self._waiting.popleft()))
        task.add_done_callback(lambda _: self._news.set())
        tasks.add(task)

    async def _pass_over(self, planned: Sequence[Planned], warning: str) -> None:
        def save() -> None:
            for one in planned:
                lifecycle.pass_over(one.record)
                one.record.input_warnings += [warning] if warning else []
                # If the edit that broke the sweep is undone, the old result serves again.
                if not (warning and one.plan in ANEW):
                    self._make_room(one)
                    self._store.save(one.record)

        async with self._writing:
            await asyncio.to_thread(save)
        await self._write_table()
        self._news.set()

    def _make_room(self, planned: Planned) -> None:
        if planned.plan in (Plan.NEW, *ANEW) and self._store.folder(planned.record.id).exists():
            self._store.set_aside(planned.record.id)

    async def signal(self, name: str) -> list[str]:
        """Send SIG`name` to the program of every running rank. Returns the ids of their runs."""
        drivers = [driver for driver in self._drivers if driver.attempt.running]
        for driver in drivers:
            driver.attempt.signalled = True
        nodes = {node for driver in drivers for node in driver.attempt.nodes}
        number = signal.Signals[f"SIG{name}"].value
        await fan_out(node.call(job.signal, number=number) for node in nodes)
        return [driver.record.id for driver in drivers]

    async def stacks(self) -> str:
        """Where the ranks of the runs in progress are, for people. It disturbs none of them."""
        lines = []
        for driver in [driver for driver in self._drivers if driver.attempt.running]:
            lines += [f"{driver.record.run.label}:", *await live_stacks(driver.attempt.nodes)]
        return "\n".join(lines) or "No run is in progress."

    async def _plan(self, context: Context, fresh: bool, keep: bool) -> list[Planned]:
        manifest, frozen = context.manifest, context.frozen
        is_added, stack, own = bool(self.context), contextlib.AsyncExitStack(), dict[int, Fleet]()

        async def fleet_of(run: Run) -> Fleet:
            if not (is_added and run.node_image):
                return (await self._pools.get(manifest, run.cluster)).fleet
            if run.cluster not in own:  # a pool's fleet would give up the nodes of a running run
                own[run.cluster] = await stack.enter_async_context(
                    self._pools.new_fleet(manifest, run.cluster)
                )
            return own[run.cluster]

        planned = await asyncio.to_thread(
            look_up, manifest, self._store, context.tracker, frozen, fresh
        )
        async with stack:
            await Recheck(context).on_hosts(planned, fleet_of, keep)
            for one in planned:
                settle(one, manifest.name, frozen, keep)
            to_run = [one.record.run for one in planned if one.plan not in SETTLED]
            await Prerequisites(context).on_hosts(to_run, fleet_of, idle=is_added)
        return planned

    async def _run(self, context: Context, pool: Pool, planned: Planned) -> None:
        store, record = self._store, planned.record
        driver = RetryLoop(context, pool, record, self._review)
        self._drivers[driver] = asyncio.current_task()
        try:
            self._make_room(planned)
            if record.id in self._dropped:
                lifecycle.pass_over(record)
            else:
                await driver.run()
            self._ending |= driver.hosts_are_ending
        except asyncio.CancelledError:
            if record.id not in self._dropped:
                raise
        finally:
            del self._drivers[driver]
            pool.unreserve(record.run)
        if record.id in self._behind and record.status == "cancelled" and not record.trained:
            lifecycle.stop_trial(record, self._behind[record.id])
        # Saved before the logs are read, which can take long, so that a kill cannot lose it.
        store.save(record)
        if record.status != "cancelled" or driver.hosts_are_ending or record.id in self._dropped:
            await asyncio.to_thread(evaluate, store, record, context.manifest.expect)
            await self._write_table()
        self._observer.finished(record)

    def _resume(self, context: Context, planned: Sequence[Planned], whole: Manifest) -> None:
        for one in planned:
            if one.plan is Plan.RESUME:
                takeover.set_old_result_aside(self._store, one.record)
            elif one.is_taken_as_stored:
                Mask.store(self._store.folder(one.record.id), one.record.run, context.secrets)
                evaluate(self._store, one.record, context.manifest.expect)
        waiting = (*self._waiting, *planned)
        self._store.save_manifest(whole, [one.record.id for one in waiting if one.plan in ANEW])

    async def _write_table(self) -> None:
        """After each run, unless the sweep is so large that this would slow it down."""
        async with self._writing:
            began = time.monotonic()
            if len(self.records) <= 1000 or began >= self._next_table:
                await asyncio.to_thread(write_results, self._store, self.records)
                self._next_table = time.monotonic() + 50 * (time.monotonic() - began)


async def _beat(context: Context) -> None:
    while True:
        await asyncio.sleep(HEARTBEAT)
        await asyncio.to_thread(context.tracker.outputs.heartbeat)


def _reap(tasks: set[asyncio.Task[None]]) -> None:
    """Take the finished ones out, and raise what they raised."""
    for task in [task for task in tasks if task.done()]:
        tasks.remove(task)
        task.result()


async def _wind_down(tasks: set[asyncio.Task[None]]) -> None:
    """Each further Ctrl-C is passed on, and cuts short what the runs are waiting for."""
    while waiting := [task for task in tasks if not task.done()]:
        for task in waiting:
            task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait(waiting)
    _reap({task for task in tasks if not task.cancelled()})
