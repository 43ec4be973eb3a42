"""One attempt at one run: its nodes, its steps around the job, and the files that it left."""

from __future__ import annotations

import asyncio
import dataclasses
import platform
import time
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from muster.core import lifecycle
from muster.core.errors import HostError
from muster.core.job import attempt_name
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
from muster.engine.provenance import Provenance
from muster.engine.resume import steps_done
from muster.engine.stage import Stage
from muster.engine.steps import StepFailed, Steps
from muster.engine.storage import Layout
from muster.engine.training import FETCH_AFTER_CANCEL, Training, job_of
from muster.fleet.node import Node
from muster.launch.devices import Share
from muster.launch.fetch import collect
from muster.launch.in_place import await_files
from muster.launch.placement import Placement
from muster.network.plan import NetworkPlan
from muster.results.evaluation import wanted_files
from muster.store.files import WORK


class AttemptRunner:
    """For a run whose job has finished, it only does the `after` steps that are still to do."""

    def __init__(self, context: Context, pool: Pool, record: RunRecord) -> None:
        self.nodes: list[Node] = []
        self.signalled = (
            False  # its ranks were told to save and leave, and so may exit 0 unfinished
        )
        self.found_no_hosts = False
        self.training = not record.trained
        self._context = context
        self._pool = pool
        self._record = record
        self._run = record.run
        self._before = record.hosts or (record.run.parent.hosts if record.run.parent else ())
        self._job: Training | None = None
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

    @property
    def running(self) -> bool:
        """Whether its ranks are."""
        return bool(self._job and self._job.running)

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
            self._job = Training(
                self._context, self._pool, record, self.nodes, self._folder, may_retry
            )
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
            timeout = FETCH_AFTER_CANCEL if status == "cancelled" else None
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
        async def collect(outcome: Outcome) -> None:
            if outcome.cancelled or not self._behind:
                await self._collect(layout, stage.placement)

        assert self._job
        return await self._job.run(stage, layout, analysis, collect)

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
            job_of(self._context, stage)  # an awkward path is told before anything runs
        return stage, layout

    @staticmethod
    def _in_place_of(steps: Sequence[Step], stage: Stage) -> list[Step]:
        names = {step.name for step in steps}
        return [step for step in stage.run.before if step.name in names]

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
