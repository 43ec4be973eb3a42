"""One attempt at one run: place it, supervise it, and bring back what it left."""

from __future__ import annotations

import asyncio
import dataclasses
import json
import platform
import time
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from muster.agent.runtime import files
from muster.core import debug, lifecycle
from muster.core.durations import format_duration
from muster.core.errors import HostError
from muster.core.job import Job, attempt_name
from muster.core.mask import Mask
from muster.core.record import Attempt, Failure, RunRecord, Status
from muster.core.steps import Step, around_nodes
from muster.core.version import VERSION
from muster.diagnosis import host_failure
from muster.diagnosis.outcome import Outcome
from muster.engine.code import BESIDE_CODE, CodeCopy
from muster.engine.context import Context
from muster.engine.failure_analysis import FailureAnalysis
from muster.engine.placement import place
from muster.engine.pool import Pool, Shortage
from muster.engine.preload import preloading
from muster.engine.provenance import Provenance
from muster.engine.resume import steps_done
from muster.engine.services import Services
from muster.engine.stage import Stage
from muster.engine.stdin_rank import connected
from muster.engine.steps import StepFailed, Steps, awkward_path
from muster.engine.storage import Layout
from muster.engine.watchdog import Watchdog, await_containers
from muster.engine.watching import AttemptWatch
from muster.fleet.fleet import on_all
from muster.fleet.node import Node
from muster.launch.build import build_job
from muster.launch.devices import Share
from muster.launch.fetch import LogFetcher, collect
from muster.launch.in_place import LogsInPlace, await_files
from muster.launch.placement import Placement
from muster.launch.processes import PACKAGES_FILE
from muster.launch.supervisor import Supervisor
from muster.network.plan import NetworkPlan
from muster.results.evaluation import wanted_files
from muster.results.events.live import follow_logs
from muster.store.files import WORK

_FETCH_AFTER_CANCEL = 2.0


class AttemptRunner:
    """For a run whose job has finished, it only does the `after` steps that are still to do."""

    def __init__(self, context: Context, pool: Pool, record: RunRecord) -> None:
        self.nodes: list[Node] = []
        self.running = False  # its ranks are
        self.signalled = False  # they were told to save and leave, and so may exit 0 unfinished
        self.found_no_hosts = False
        self.training = not record.trained
        self._context = context
        self._pool = pool
        self._record = record
        self._run = record.run
        self._before = record.hosts or (record.run.parent.hosts if record.run.parent else ())
        self._copy: CodeCopy | None = None
        # The nodes of a controller that was killed. A later attempt that got none proves nothing.
        placed = [one for one in record.attempts if one.hosts]
        self._left = [h for one in placed[-1:] if one.status != "ok" for h in one.hosts]
        now = datetime.now().astimezone().isoformat(timespec="seconds")
        self._attempt = Attempt(len(record.attempts), now) if self.training else record.attempts[-1]
        self._folder = context.store.folder(record.id) / attempt_name(self._attempt.number)
        self._steps = Steps(context, record, self._folder)
        before = self._run.before if self.training else ()
        if context.manifest.login_steps_done:
            before = tuple(step for step in before if step.on != "login")
        self._early, self._ahead, self._behind, _ = around_nodes(before, self._run.after)

    async def run(self, may_retry: bool = False, since: float | None = None) -> None:
        """Leaves the result in the record. Being cancelled gives the status `cancelled`.
        For a retry, `since` is when the attempt before it ended."""
        record, attempt = self._record, self._attempt
        if self.training:
            record.attempts.append(attempt)
        began, failure = time.monotonic(), None
        status: Status = "failed"
        try:
            await self._pool.end_earlier(self._left)
            self.nodes = await self._pool.take(self._run, self._before)
            began = time.monotonic()
            self._watch = AttemptWatch(self._context, self._pool, record, may_retry)
            status, failure = await self._watched()
        except Shortage as shortage:
            self.found_no_hosts = True
            failure = _shortage_failure(shortage)
        except HostError as error:
            failure = host_failure(error)
        except StepFailed as step:
            failure = step.failure
        except asyncio.CancelledError:
            status = "cancelled"
        finally:
            self._pool.give_back(self.nodes, self._run)
        if self.training:
            attempt.seconds = round(time.monotonic() - began, 3)
            attempt.waited = round(began - (since or began), 3)
        lifecycle.end_attempt(record, status, failure)

    @property
    def _shares(self) -> dict[str, Share]:
        return self._pool.packing.shares_of(self._run)

    async def _watched(self) -> tuple[Status, Failure | None]:
        provenance = Provenance(self._context, self._record, self._attempt, self.nodes)
        status: Status = "failed"
        try:
            status, failure = await self._try(provenance)
        except asyncio.CancelledError:
            status = "cancelled"
            raise
        except (HostError, StepFailed) as error:
            raise await self._pool.taken_away(self.nodes) or error from None
        finally:
            timeout = _FETCH_AFTER_CANCEL if status == "cancelled" else None
            await provenance.end(status == "ok", timeout)
        if failure and (hint := provenance.copy.hint("\n".join([failure.message, *failure.lines]))):
            failure = dataclasses.replace(failure, advice=f"{hint} {failure.advice}".rstrip())
        return status, failure

    async def _try(self, provenance: Provenance) -> tuple[Status, Failure | None]:
        context, record, attempt = self._context, self._record, self._attempt
        if self.training:
            attempt.hosts = [node.host for node in self.nodes]
            attempt.devices = {host: list(share.devices) for host, share in self._shares.items()}
        Mask.store(self._folder.parent, self._run, context.secrets)
        await provenance.look()
        if self._early:  # which may make what is sent to the nodes
            await self._steps.run(self._early, None)
            await provenance.after_local_steps()
        network = await self._pool.network.plan(self.nodes, self._run)
        stage, layout = await self._place(network, provenance)
        lifecycle.start(record)
        if self.training:
            record.run_dir, record.sharing = stage.placement.nodes[0].run_dir, layout.sharing
            record.versions = self._versions()
            attempt.master = f"{stage.placement.address}:{stage.placement.port}"
        analysis = FailureAnalysis(self.nodes, network)
        await analysis.begin()
        if self._ahead:
            await asyncio.to_thread(context.store.save, record)
            context.observer.started(record)
            await self._steps.run(self._in_place_of(self._ahead, stage), stage)
        if self._ahead and await provenance.must_move(self._steps.once_ran):
            # Nobody can tell a person's edit from a step's, so the steps are done in the copy too.
            stage, layout = await self._place(network, provenance)
            await self._steps.run(self._in_place_of(self._ahead, stage), stage)
        run_dirs = [site.run_dir for site in stage.placement.nodes]
        stage = dataclasses.replace(
            stage, run=await provenance.begin(stage.run, run_dirs, self.training)
        )
        status: Status = "ok"
        failure = None
        await asyncio.to_thread(context.store.save, record)
        if not self._ahead:
            context.observer.started(record)
        if self.training:
            status, failure = await self._train(stage, layout, analysis)
            if status == "cancelled":
                return status, None
            if status == "ok" and self._run.after and not self.signalled:
                await provenance.job_ended()
                lifecycle.finish_job(record)
                await asyncio.to_thread(context.store.save, record)
        await self._after(stage, layout, status)
        return status, failure

    async def _train(
        self, stage: Stage, layout: Layout, analysis: FailureAnalysis
    ) -> tuple[Status, Failure | None]:
        attempt = self._attempt
        services = Services(self._context, stage, self._folder, analysis, self._unkillable)
        async with services:
            if failure := await services.start():
                error = await self._pool.taken_away(self.nodes)
                return "failed", host_failure(error) if error else failure
            async with connected(self._context, stage, attempt) as stage:
                job = self._job(stage)
                outcome = await self._supervise(job, layout, stage, analysis, services)
            attempt.exits = {str(exit.rank): exit.status for exit in outcome.exits}
            attempt.torchrun_nodes = outcome.torchrun_nodes
            if outcome.cancelled:
                return "cancelled", None
            return await self._judge(outcome, analysis, services)

    def _unkillable(self, error: HostError) -> None:
        self._pool.mark_down(error)
        self._context.observer.note(f"Warning: {error}")

    async def _place(self, network: NetworkPlan, provenance: Provenance) -> tuple[Stage, Layout]:
        run, layout, placement = await place(
            self._context, self._record, self.nodes, network, provenance, self._shares
        )
        self._copy = provenance.copy
        copy = provenance.copy.dest if provenance.copy.is_own else ""
        stage = Stage(
            run, self._run, self.nodes, placement, layout.logs_in_place, self._pool.lost, copy
        )
        if self._ahead or run.services:
            self._job(stage)  # an awkward path is told before anything runs
        return stage, layout

    @staticmethod
    def _in_place_of(steps: Sequence[Step], stage: Stage) -> list[Step]:
        names = {step.name for step in steps}
        return [step for step in stage.run.before if step.name in names]

    def _job(self, stage: Stage) -> Job:
        try:
            return build_job(stage.run, stage.placement, self._context.manifest.active)
        except ValueError as error:
            raise awkward_path(self.nodes[0], error) from None

    async def _after(self, stage: Stage, layout: Layout, status: Status) -> None:
        """The steps from the first that has not passed as it stands."""
        record, context = self._record, self._context
        keys = context.tracker.after_steps(self._run, context.frozen[record.id])
        first = steps_done(record.after_done, keys)
        del record.after_done[first:]
        uncollected = bool(self._behind)  # these steps may make what is to be collected
        try:
            for number, step in list(enumerate(stage.run.after))[first:]:
                if uncollected and number >= len(self._behind):
                    uncollected = False
                    await self._collect(layout, stage.placement)
                await self._steps.run([step], stage, status)
                if status == "ok":
                    record.after_done.append(keys[number])
        except (StepFailed, HostError) as error:
            if status == "ok":
                if uncollected and isinstance(error, StepFailed):
                    await self._collect(layout, stage.placement)
                raise
            # A step that fails after the job did must not hide why the job failed.
            context.observer.note(f"Warning: {error}")
        if uncollected:
            await self._collect(layout, stage.placement)

    async def _judge(
        self, outcome: Outcome, analysis: FailureAnalysis, services: Services
    ) -> tuple[Status, Failure | None]:
        context, record = self._context, self._record
        if self._watch.failure:
            return "failed", self._watch.failure
        if outcome.timed_out and not analysis.hang:
            limit = format_duration(self._run.timeout or 0)
            message = f"the run was ended at its timeout of {limit}."
            advice = "Raise `timeout`, if it only needs longer."
            return "timeout", Failure("timeout", message, advice)
        if error := await self._pool.taken_away(self.nodes):
            return "failed", host_failure(error)
        failure = await services.verdict(await analysis.verdict(outcome))
        if failure and failure.cause == "network" and failure.host is None:
            self._pool.clear_down([node.name for node in self.nodes if node.lost])
        if failure and failure.rank is not None:
            log = context.store.log(record.id, self._attempt.number, failure.rank)
            if log.exists():
                failure = dataclasses.replace(failure, log=str(log.relative_to(context.store.root)))
        return "failed" if failure else "ok", failure

    async def _supervise(
        self,
        job: Job,
        layout: Layout,
        stage: Stage,
        analysis: FailureAnalysis,
        services: Services,
    ) -> Outcome:
        placement = stage.placement
        context, note, folder = self._context, self._context.observer.note, self._folder
        folder.mkdir(exist_ok=True)
        terminal = placement.terminal
        logs = LogsInPlace(folder) if layout.logs_in_place else LogFetcher(job, folder)
        watchdog = Watchdog(
            self._run.hang_timeout,
            lambda text: note(f"Warning: {self._run.label}: {text}"),
            self._run.metrics,
        )

        def on_output(rank: int, lines: list[str]) -> None:
            if (step := watchdog.output(rank, lines)) is not None:
                self._watch.saw_step(rank, step)
            if not terminal or rank != terminal.rank:  # whose output is shown as it comes
                context.observer.output(self._record, rank, lines)

        def on_sizes(node: Node, sizes: dict[int, int]) -> None:
            watchdog.sizes(sizes)
            logs.grew(node, sizes)

        async def watch() -> None:
            if terminal:  # the ranks may wait for a person
                return
            await await_containers(self.nodes, job, placement, supervisor.key)
            analysis.examine_hang(await watchdog.watch(self.nodes), job, supervisor)

        supervisor = Supervisor(
            job, self.nodes, context.secrets, on_output, on_sizes, self._pool.lost
        )
        services.guard(supervisor)
        async with self._watch.during(supervisor, self.nodes[: self._run.nodes], folder):
            watching, self.running = asyncio.create_task(watch()), True
            plotting = asyncio.create_task(follow_logs(folder, self._run, job))
            try:
                with preloading(context, self._pool, stage, supervisor.key):
                    outcome = await supervisor.run(self._run.timeout)
            finally:
                watching.cancel()
                plotting.cancel()
                self.running = False
        for error in outcome.unkillable:
            self._unkillable(error)
        try:
            timeout = _FETCH_AFTER_CANCEL if outcome.cancelled and layout.lasts else None
            collecting = outcome.cancelled or not self._behind
            await asyncio.wait_for(
                self._fetch_results(logs, layout, placement, collecting), timeout
            )
        except HostError as error:
            outcome.host_errors.append(error)
        except asyncio.TimeoutError:
            note(f"The rest of the logs is on the nodes, in {layout.attempt_dir}.")
        return outcome

    async def _fetch_results(
        self, logs: LogFetcher | LogsInPlace, layout: Layout, placement: Placement, collecting: bool
    ) -> None:
        await self._pool.fence.visited()
        with debug.suppress(HostError, ValueError):  # the job may have no Python
            path = f"{placement.nodes[0].attempt_dir}/{PACKAGES_FILE}"
            self._record.versions["job"] = json.loads(
                await self.nodes[0].call(files.read, path=path)
            )
        work = [logs.finish()]
        if collecting:
            work.append(self._collect(layout, placement))
        await on_all(work)

    async def _collect(self, layout: Layout, placement: Placement) -> None:
        sites = zip(self.nodes, placement.nodes, strict=True)
        folders = {node: site.run_dir for node, site in sites if not node.lost}
        bring = await_files if layout.files_in_place else collect
        target = self._context.store.folder(self._record.id) / WORK
        await bring(folders, wanted_files(self._run) if layout.lasts else ["*", ".*"], target)
        if self._copy and not layout.lasts:
            await self._copy.rescue(target / BESIDE_CODE)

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
