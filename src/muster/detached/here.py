"""An experiment whose controller is this process."""

from __future__ import annotations

import asyncio
import json
import os
from collections.abc import Callable, Mapping, Sequence

from muster.core.files import write_text
from muster.core.manifest import Manifest
from muster.core.observer import Observer
from muster.core.record import RunRecord
from muster.detached import requests
from muster.detached.order import FORMAT, Order
from muster.detached.result import Result, notify, stored_records, write_result
from muster.detached.shares import refuse_live_jobs
from muster.experiment.controller import Controller
from muster.fleet.interrupts import run_interruptibly
from muster.results import lock
from muster.results.store import Store

Resolver = Callable[[Sequence[int]], Order]
_PLAN = ".muster-plan"


def run_here(
    store: Store,
    order: Order,
    secrets: Mapping[str, str],
    observer: Observer,
    resolve: Resolver | None = None,
) -> Result:
    """`resolve` gives the order for the accelerators that are found. Without it, this one is
    final. Ctrl-C and `muster cancel` give a Result with the exit status 130."""
    controller = Controller(store, _Planning(store, observer))
    cut = False

    async def work() -> None:
        nonlocal order
        task = asyncio.current_task()
        assert task
        async with controller, requests.answering(store.root, controller, task.cancel):
            if resolve:
                order = resolve(await controller.count_accelerators(order.manifest))
            await controller.execute(order.manifest, secrets, order.fresh, order.code_reader())

    refuse_live_jobs(store)
    with lock.claim(store):
        requests.forget(store.root)
        try:
            try:
                run_interruptibly(work())
            except (KeyboardInterrupt, asyncio.CancelledError):
                cut = True
            result = write_result(store, order, controller.records, cut)
        except OSError:
            if controller.records:  # whoever waits for word must hear of a full disk too
                paths = store.root, store.results_csv, store.report
                notify(order.manifest, Result(controller.records, [], 1, *paths), secrets, observer)
            raise
        forget_plan(store)
    if result.runs:
        notify(order.manifest, result, secrets, observer)
    return result


def count_accelerators(store: Store, manifest: Manifest, observer: Observer) -> tuple[int, ...]:
    """For a controller that cannot read the experiment file, and so needs them beforehand."""

    async def work() -> tuple[int, ...]:
        async with Controller(store, observer) as controller:
            return await controller.count_accelerators(manifest)

    return run_interruptibly(work())


def was_cut_off(store: Store) -> bool:
    """For a folder that nobody holds: whether its last controller ended without summing up."""
    return (store.root / _PLAN).exists()


def forget_plan(store: Store) -> None:
    (store.root / _PLAN).unlink(missing_ok=True)


def current_records(store: Store, manifest: Manifest) -> list[RunRecord]:
    """A run that is to run again is pending, though its folder still has the earlier result."""
    try:
        planned = json.loads((store.root / _PLAN).read_bytes())["runs"]
    except (OSError, ValueError):
        planned = {}
    waiting = {run for run, version in planned.items() if _version(store, run) == version}
    return [RunRecord(r.run) if r.id in waiting else r for r in stored_records(store, manifest)]


class _Planning(Observer):
    """Passes everything on, and leaves a note of the plan for `muster status`."""

    def __init__(self, store: Store, inner: Observer) -> None:
        self._store, self._inner = store, inner
        for name in vars(Observer):
            if not name.startswith("_") and name != "planned":
                setattr(self, name, getattr(inner, name))

    def planned(self, to_run: Sequence[RunRecord], reused: Sequence[RunRecord]) -> None:
        runs = {record.id: _version(self._store, record.id) for record in to_run}
        write_text(self._store.root / _PLAN, json.dumps({"format": FORMAT, "runs": runs}))
        self._inner.planned(to_run, reused)


def _version(store: Store, run_id: str) -> int | None:
    try:
        return os.stat(store.folder(run_id) / "run.json").st_mtime_ns
    except OSError:
        return None
