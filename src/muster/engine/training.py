"""An attempt's job, with its services: running it, fetching its logs, and judging its end."""

from __future__ import annotations

import asyncio
import dataclasses
import json
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from muster.agent.runtime import files
from muster.core import debug
from muster.core.durations import format_duration
from muster.core.errors import HostError
from muster.core.job import Job
from muster.core.record import Failure, RunRecord, Status
from muster.diagnosis import host_failure
from muster.diagnosis.outcome import Outcome
from muster.engine.context import Context
from muster.engine.failure_analysis import FailureAnalysis
from muster.engine.pool import Pool
from muster.engine.preload import preloading
from muster.engine.services import Services
from muster.engine.stage import Stage
from muster.engine.stdin_rank import connected
from muster.engine.steps import awkward_path
from muster.engine.storage import Layout
from muster.engine.watchdog import Watchdog, await_containers
from muster.engine.watching import AttemptWatch
from muster.fleet.fleet import on_all
from muster.fleet.node import Node
from muster.launch.build import build_job
from muster.launch.fetch import LogFetcher
from muster.launch.in_place import LogsInPlace
from muster.launch.placement import Placement
from muster.launch.processes import PACKAGES_FILE
from muster.launch.supervisor import Supervisor
from muster.results.events.live import follow_logs

FETCH_AFTER_CANCEL = 2.0

Collect = Callable[[Outcome], Awaitable[None]]  # fetches the job's files, if they are due


def job_of(context: Context, stage: Stage) -> Job:
    """Raises HostError."""
    try:
        return build_job(stage.run, stage.placement, context.manifest.active)
    except ValueError as error:
        raise awkward_path(stage.nodes[0], error) from None


class Training:
    """Of the record's last attempt, whose logs go to `folder`."""

    def __init__(
        self,
        context: Context,
        pool: Pool,
        record: RunRecord,
        nodes: Sequence[Node],
        folder: Path,
        may_retry: bool,
    ) -> None:
        self.running = False  # its ranks are
        self._context, self._pool, self._record, self._nodes = context, pool, record, nodes
        self._run, self._attempt, self._folder = record.run, record.attempts[-1], folder
        self._watch = AttemptWatch(context, pool, record, may_retry)

    async def run(
        self, stage: Stage, layout: Layout, analysis: FailureAnalysis, collect: Collect
    ) -> tuple[Status, Failure | None]:
        attempt = self._attempt
        services = Services(self._context, stage, self._folder, analysis, self._unkillable)
        async with services:
            if failure := await services.start():
                error = await self._pool.taken_away(self._nodes)
                return "failed", host_failure(error) if error else failure
            async with connected(self._context, stage, attempt) as stage:
                job = job_of(self._context, stage)
                outcome = await self._supervise(job, layout, stage, analysis, services, collect)
            attempt.exits = {str(exit.rank): exit.status for exit in outcome.exits}
            attempt.torchrun_nodes = outcome.torchrun_nodes
            if outcome.cancelled:
                return "cancelled", None
            return await self._judge(outcome, analysis, services)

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
        if error := await self._pool.taken_away(self._nodes):
            return "failed", host_failure(error)
        failure = await services.verdict(await analysis.verdict(outcome))
        if failure and failure.cause == "network" and failure.host is None:
            self._pool.clear_down([node.name for node in self._nodes if node.lost])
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
        collect: Collect,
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
            await await_containers(self._nodes, job, placement, supervisor.key)
            analysis.examine_hang(await watchdog.watch(self._nodes), job, supervisor)

        supervisor = Supervisor(
            job, self._nodes, context.secrets, on_output, on_sizes, self._pool.lost
        )
        services.guard(supervisor)
        async with self._watch.during(supervisor, self._nodes[: self._run.nodes], folder):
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
            timeout = FETCH_AFTER_CANCEL if outcome.cancelled and layout.lasts else None
            fetching = self._fetch_results(logs, placement, lambda: collect(outcome))
            await asyncio.wait_for(fetching, timeout)
        except HostError as error:
            outcome.host_errors.append(error)
        except asyncio.TimeoutError:
            note(f"The rest of the logs is on the nodes, in {layout.attempt_dir}.")
        return outcome

    async def _fetch_results(
        self,
        logs: LogFetcher | LogsInPlace,
        placement: Placement,
        collect: Callable[[], Awaitable[None]],
    ) -> None:
        await self._pool.fence.visited()
        with debug.suppress(HostError, ValueError):  # the job may have no Python
            path = f"{placement.nodes[0].attempt_dir}/{PACKAGES_FILE}"
            self._record.versions["job"] = json.loads(
                await self._nodes[0].call(files.read, path=path)
            )
        await on_all([logs.finish(), collect()])

    def _unkillable(self, error: HostError) -> None:
        self._pool.mark_down(error)
        self._context.observer.note(f"Warning: {error}")
