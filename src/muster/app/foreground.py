"""An experiment whose controller is this process."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping, Sequence

from muster.app import control
from muster.app.batch.job_folder import refuse_live_jobs
from muster.app.plan import Planning, forget_plan
from muster.app.request import RunRequest
from muster.app.result import Result, notify, write_result
from muster.core.manifest import Manifest
from muster.core.observer import Observer
from muster.engine.context import Context
from muster.engine.controller import Controller
from muster.fleet.interrupts import run_interruptibly
from muster.store import lock
from muster.store.files import Store

Resolver = Callable[[Sequence[int]], RunRequest]


def run_here(
    store: Store,
    order: RunRequest,
    secrets: Mapping[str, str],
    observer: Observer,
    resolve: Resolver | None = None,
) -> Result:
    """`resolve` gives the order for the accelerators that are found. Without it, this one is
    final. Ctrl-C and `muster cancel` give a Result with the exit status 130."""
    controller = Controller(store, planning := Planning(store, observer))
    cut = False

    async def work() -> None:
        nonlocal order
        task = asyncio.current_task()
        assert task
        async with controller, control.answering(store.root, controller, task.cancel):
            tracker = order.tracker(store, secrets)
            if resolve:  # the code is frozen while the hosts are reached
                counting = controller.count_accelerators(order.manifest)
                counts, _ = await asyncio.gather(
                    counting, asyncio.to_thread(order.with_frozen, tracker)
                )
                order = resolve(counts)
            order = await asyncio.to_thread(order.with_frozen, tracker)
            context = Context(order.manifest, secrets, store, planning, tracker, order.frozen)
            await controller.execute(context, order.fresh, order.keep)

    refuse_live_jobs(store)
    with lock.claim(store):
        control.forget(store.root)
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
