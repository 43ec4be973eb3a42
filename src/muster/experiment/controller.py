"""Takes a Manifest's runs, one after another, to their records."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Mapping

from muster.core.manifest import Manifest
from muster.core.observer import Observer
from muster.core.record import RunRecord
from muster.core.text import count
from muster.experiment.attempt import AttemptRunner
from muster.experiment.code import CodeReader
from muster.experiment.context import Context
from muster.experiment.pool import Pool
from muster.experiment.resume import Plan, survey
from muster.experiment.storage import Storage
from muster.fleet.fleet import Fleet
from muster.results.evaluation import evaluate
from muster.results.store import Store
from muster.results.tables import write_results


class Controller(contextlib.AsyncExitStack):
    """Use it with `async with`, while the store is claimed. `records` is always up to date."""

    def __init__(self, store: Store, observer: Observer) -> None:
        super().__init__()
        self.records: list[RunRecord] = []
        self._store = store
        self._observer = observer
        self._pools: dict[int, Pool] = {}
        self._next_table = 0.0

    async def count_accelerators(self, manifest: Manifest) -> tuple[int, ...]:
        """The number on each node, for each cluster that has runs which depend on it."""
        counts = list(manifest.accelerators)
        for index, cluster in enumerate(manifest.clusters):
            sizes = [
                run.nodes for run in manifest.runs if run.cluster == index and run.per_accelerator
            ]
            if not sizes:
                continue
            found = await (await self._pool(manifest, index)).accelerators(max(sizes))
            if found is None and (last := self._store.load_manifest()):
                # With the hosts out of reach, the finished runs are still known by their old shape.
                known = dict(
                    zip((c.identity for c in last.clusters), last.accelerators, strict=False)
                )
                found = known.get(cluster.identity)
            counts[index] = counts[index] if found is None else found
        return tuple(counts)

    async def execute(self, manifest: Manifest, secrets: Mapping[str, str], fresh: bool) -> None:
        """When cancelled, it ends the run in progress, records that, and starts no other."""
        store, reader = self._store, CodeReader(manifest)
        self.records, plans = await asyncio.to_thread(self._resume, manifest, reader, fresh)
        self._announce(plans)
        context = Context(manifest, secrets, store, Storage(store), self._observer)
        await self._write_table()
        for record in self.records:
            if plans[record.id] is Plan.REUSE:
                continue
            # Read for each run, because people go on editing while a sweep runs.
            record.code = await asyncio.to_thread(reader.read, record.run)
            if plans[record.id] is not Plan.GO_ON and store.folder(record.id).exists():
                store.set_aside(record.id)
            pool = await self._pool(manifest, record.run.cluster)
            await AttemptRunner(context, pool, record).run()
            # Saved before the logs are read, which can take long, so that a kill cannot lose it.
            store.save(record)
            if record.status == "cancelled":
                self._observer.finished(record)
                raise asyncio.CancelledError
            await asyncio.to_thread(evaluate, store, record)
            await self._write_table()
            self._observer.finished(record)

    def _resume(
        self, manifest: Manifest, reader: CodeReader, fresh: bool
    ) -> tuple[list[RunRecord], dict[str, Plan]]:
        records, plans = [], {}
        for record, plan in survey(manifest, self._store, reader, fresh):
            records.append(record)
            plans[record.id] = plan
            if plan is Plan.REUSE:
                evaluate(self._store, record)
        self._store.save_manifest(manifest)
        return records, plans

    def _announce(self, plans: Mapping[str, Plan]) -> None:
        note, tally = self._observer.note, Counter(plans.values())
        if reused := tally[Plan.REUSE]:
            note(f"{count(reused, 'finished run')} reused. Use --fresh to run everything again.")
        if unfinished := tally[Plan.GO_ON]:
            note(f"Going on with {count(unfinished, 'unfinished run')}.")
        for plan in (Plan.CODE_CHANGED, Plan.FRESH):
            if tally[plan]:
                aside = self._store.root / "superseded"
                note(
                    f"Running {count(tally[plan], 'run')} again: {plan.value}. "
                    f"The old results move to {aside}."
                )
        self._observer.planned(
            [record for record in self.records if plans[record.id] is not Plan.REUSE],
            [record for record in self.records if plans[record.id] is Plan.REUSE],
        )

    async def _write_table(self) -> None:
        """After each run, unless the sweep is so large that this would slow it down."""
        began = time.monotonic()
        if len(self.records) <= 1000 or began >= self._next_table:
            await asyncio.to_thread(write_results, self._store, self.records)
            self._next_table = time.monotonic() + 50 * (time.monotonic() - began)

    async def _pool(self, manifest: Manifest, index: int) -> Pool:
        if index not in self._pools:
            fleet = Fleet(manifest.clusters[index], manifest.host_timeout, self._observer.note)
            self._pools[index] = Pool(await self.enter_async_context(fleet), self._observer.note)
        return self._pools[index]
