"""One attempt at one run: place it, supervise it, and bring back what it left."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import json
import platform
import time
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from muster.agent import files
from muster.core.durations import format_duration
from muster.core.errors import HostError
from muster.core.job import Job, attempt_name
from muster.core.mask import Mask
from muster.core.record import Attempt, Failure, RunRecord, Status
from muster.core.steps import Step, around_nodes
from muster.core.version import VERSION
from muster.experiment.context import Context
from muster.experiment.inquiry import Inquiry
from muster.experiment.placement import place
from muster.experiment.pool import Pool, Shortage
from muster.experiment.steps import Stage, StepFailed, Steps, awkward_path
from muster.experiment.storage import Layout
from muster.experiment.watchdog import Watchdog
from muster.fleet.fleet import on_all
from muster.fleet.node import Node
from muster.health.usage import Sampler
from muster.launch.build import PACKAGES_FILE, Placement, build_job
from muster.launch.diagnosis import host_failure
from muster.launch.fetch import LogFetcher, collect
from muster.launch.outcome import Outcome
from muster.launch.supervisor import Supervisor
from muster.results.evaluation import wanted_files
from muster.results.store import WORK

_FETCH_AFTER_CANCEL = 2.0


class AttemptRunner:
    def __init__(self, context: Context, pool: Pool, record: RunRecord) -> None:
        self.nodes: list[Node] = []
        self.running = False  # its ranks are
        self.found_no_hosts = False
        self._context = context
        self._pool = pool
        self._record = record
        self._run = record.run
        self._before = record.hosts
        now = datetime.now().astimezone().isoformat(timespec="seconds")
        self._attempt = Attempt(len(record.attempts), started=now)
        self._folder = context.store.folder(record.id) / attempt_name(self._attempt.number)
        self._steps = Steps(context, record, self._folder)
        before = self._run.before
        if context.manifest.login_steps_done:
            before = tuple(step for step in before if step.on != "login")
        self._early, self._ahead, self._behind, self._late = around_nodes(before, self._run.after)

    async def run(self) -> None:
        """Leaves the result in the record. Being cancelled gives the status `cancelled`."""
        record, attempt = self._record, self._attempt
        record.attempts.append(attempt)
        began = time.monotonic()
        try:
            self.nodes = await self._pool.take(self._run, self._before)
            began = time.monotonic()
            attempt.status, attempt.failure = await self._try()
        except Shortage as shortage:
            self.found_no_hosts = True
            attempt.status, attempt.failure = "failed", _shortage_failure(shortage)
        except HostError as error:
            attempt.status, attempt.failure = "failed", host_failure(error)
        except StepFailed as step:
            attempt.status, attempt.failure = "failed", step.failure
        except asyncio.CancelledError:
            attempt.status = "cancelled"
        finally:
            self._context.shipping.release(self.nodes)
            self._pool.give_back(self.nodes)
        attempt.seconds = round(time.monotonic() - began, 3)
        record.status, record.failure = attempt.status, attempt.failure

    async def _try(self) -> tuple[Status, Failure | None]:
        context, record = self._context, self._record
        self._attempt.hosts = [node.host for node in self.nodes]
        Mask.store(self._folder.parent, self._run, context.secrets)
        await self._steps.run(self._early, None)  # which may make what is sent to the nodes
        network = await self._pool.network.plan(self.nodes, self._run)
        self._run, layout, placement = await place(context, record, self.nodes, network)
        try:
            job = build_job(self._run, placement, context.manifest.active)
        except ValueError as error:
            raise awkward_path(self.nodes[0], error) from None
        self._attempt.master = f"{placement.address}:{placement.port}"
        record.status, record.failure = "running", None
        record.run_dir, record.sharing = placement.sites[0].run_dir, layout.sharing
        record.versions = self._versions()
        inquiry = Inquiry(self.nodes, network)
        await asyncio.gather(asyncio.to_thread(context.store.save, record), inquiry.begin())
        context.observer.started(record)

        stage = Stage(self._run, self.nodes, placement, layout.logs_in_place, self._pool.lost)
        await self._steps.run(self._ahead, stage)
        outcome = await self._supervise(job, layout, placement, inquiry)
        self._attempt.exits = {str(exit.rank): exit.status for exit in outcome.exits}
        if outcome.cancelled:
            return "cancelled", None
        status, failure = await self._judge(outcome, inquiry)
        if self._behind:  # which may make what is to be collected
            try:
                await self._follow_up(self._behind, stage, status)
            except StepFailed:
                await self._collect(layout, placement)
                raise
            await self._collect(layout, placement)
        await self._follow_up(self._late, None, status)
        return status, failure

    async def _follow_up(self, steps: Sequence[Step], stage: Stage | None, status: Status) -> None:
        """A step that fails after the job did must not hide why the job failed."""
        try:
            await self._steps.run(steps, stage, status)
        except (StepFailed, HostError) as error:
            if status == "ok":
                raise
            self._context.observer.note(f"Warning: {error}")

    async def _judge(self, outcome: Outcome, inquiry: Inquiry) -> tuple[Status, Failure | None]:
        context, record = self._context, self._record
        if outcome.timed_out and not inquiry.hang:
            limit = format_duration(self._run.timeout or 0)
            message = f"the run was ended at its timeout of {limit}."
            advice = "Raise `timeout`, if it only needs longer."
            return "timeout", Failure("timeout", message, advice)
        failure = await inquiry.verdict(outcome)
        if failure and failure.cause == "network" and failure.host is None:
            self._pool.pardon([node.name for node in self.nodes if node.lost])
        if failure and failure.rank is not None:
            log = context.store.log(record.id, self._attempt.number, failure.rank)
            if log.exists():
                failure = dataclasses.replace(failure, log=str(log.relative_to(context.store.root)))
        return "failed" if failure else "ok", failure

    async def _supervise(
        self, job: Job, layout: Layout, placement: Placement, inquiry: Inquiry
    ) -> Outcome:
        context, note, folder = self._context, self._context.observer.note, self._folder
        folder.mkdir(exist_ok=True)
        logs = None if layout.logs_in_place else LogFetcher(job, folder)
        watchdog = Watchdog(
            self._run.hang_timeout, lambda text: note(f"Warning: {self._run.label}: {text}")
        )

        def on_output(rank: int, lines: list[str]) -> None:
            watchdog.output(rank, lines)
            context.observer.output(self._record, rank, lines)

        def on_sizes(node: Node, sizes: dict[int, int]) -> None:
            watchdog.sizes(sizes)
            if logs:
                logs.grew(node, sizes)

        async def watch() -> None:
            inquiry.examine_hang(await watchdog.watch(self.nodes), job, supervisor)

        supervisor = Supervisor(
            job, self.nodes, context.secrets, on_output, on_sizes, self._pool.lost
        )
        async with Sampler(self.nodes, self._run, folder) as usage:
            watching, self.running = asyncio.create_task(watch()), True
            try:
                outcome = await supervisor.run(self._run.timeout)
            finally:
                watching.cancel()
                self.running = False
        self._attempt.gpu = usage.summary
        for error in outcome.unkillable:
            self._pool.withhold(error)
            note(f"Warning: {error}")
        try:
            patience = _FETCH_AFTER_CANCEL if outcome.cancelled else None
            collecting = outcome.cancelled or not self._behind
            await asyncio.wait_for(self._bring_back(logs, layout, placement, collecting), patience)
        except HostError as error:
            outcome.host_errors.append(error)
        except asyncio.TimeoutError:
            note(f"The rest of the logs is on the nodes, in {layout.attempt_dir}.")
        return outcome

    async def _bring_back(
        self, logs: LogFetcher | None, layout: Layout, placement: Placement, collecting: bool
    ) -> None:
        await self._pool.fence.visited()
        with contextlib.suppress(HostError, ValueError):  # the job may have no Python
            path = f"{placement.sites[0].attempt_dir}/{PACKAGES_FILE}"
            self._record.versions["job"] = json.loads(
                await self.nodes[0].call(files.read, path=path)
            )
        work = [logs.finish()] if logs else []
        if collecting:
            work.append(self._collect(layout, placement))
        await on_all(work)

    async def _collect(self, layout: Layout, placement: Placement) -> None:
        sites = zip(self.nodes, placement.sites, strict=True)
        folders = {node: site.run_dir for node, site in sites if not node.lost}
        if (patterns := wanted_files(self._run)) and not layout.files_in_place:
            await collect(folders, patterns, self._context.store.folder(self._record.id) / WORK)

    def _versions(self) -> dict[str, Any]:
        names = ("system", "kernel", "python", "vendor", "accelerators", "driver")
        nodes = {n.name: {name: getattr(n.facts, name) for name in names} for n in self.nodes}
        return {"muster": VERSION, "python": platform.python_version(), "nodes": nodes}


def _shortage_failure(shortage: Shortage) -> Failure:
    if not shortage.errors:
        return Failure("environment", str(shortage), "Ask for fewer nodes, or name more hosts.")
    first, *others = shortage.errors
    lines = [f"Also: {error}" for error in others[:20]]
    if len(others) > len(lines):
        lines.append(f"And {len(others) - len(lines):,} more hosts.")
    return dataclasses.replace(host_failure(first), lines=tuple(lines))
