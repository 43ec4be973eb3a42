"""The controller inside a batch job."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import signal
import time
from collections.abc import Awaitable, Iterator
from dataclasses import dataclass
from pathlib import Path

from muster import backends
from muster.app import control
from muster.app.batch import endings, submission
from muster.app.batch.finalize import finalize_experiment
from muster.app.batch.job_folder import BEGINS, JobFolder, open_folders
from muster.app.event_log import EventLogWriter
from muster.app.request import carried_secrets, write_request
from muster.app.result import stored_records
from muster.backends.scheduler import REQUEUED, NoAnswer
from muster.core import debug, lifecycle
from muster.core.errors import InputError, MusterError
from muster.core.lifecycle import UNFINISHED
from muster.core.manifest import Manifest
from muster.core.record import Failure, RunRecord, Status
from muster.engine.context import Context
from muster.engine.controller import Controller
from muster.results import verdict
from muster.store import lock, markers
from muster.store.files import Store

_ASK_EVERY = 3.0
_LONGEST_GRACE = 3600


@dataclass(frozen=True)
class Ending:
    status: Status
    failure: Failure | None
    goes_on: bool  # in this job's next life, or in a new job


def main(path: Path) -> int:
    folder = JobFolder(path)
    folder.store.claim_file.touch()  # or an earlier job's tables would pass for a stranger's files
    with lock.claim(folder.store, shared=True, successor=True):
        control.forget(folder.path)
        return Batch(folder).run()


class Batch:
    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder
        self._request = folder.request
        self._scheduler = folder.scheduler
        backend = backends.named(self._request.manifest.clusters[folder.batch.cluster].backend)
        if not (job := backend.current_job()):
            raise InputError(f"this is no job. Submit the script with {self._scheduler.command}.")
        self._job, self._hosts = job.id, job.hosts
        self._secrets = carried_secrets(self._request.manifest)
        self._event_log = EventLogWriter(folder.event_log)
        self._controller = Controller(folder.store, self._event_log, self._review)
        self._ending: Ending | None = None
        self._deciding = asyncio.Lock()
        self._terminated = asyncio.Event()
        self._warned: asyncio.Future[list[str]] | None = None  # gives the runs that got the signal
        self._lost: list[str] = []
        self._idle: dict[str, str] = {}  # a warning, for each run that leaves accelerators unused
        self._asked = -_ASK_EVERY

    def run(self) -> int:
        folder, store = self._folder, Store(self._folder.store.root)
        print(f"{BEGINS} job {self._job}.", flush=True)
        if not folder.open.exists() and self._job not in folder.jobs():
            self._open_by_hand(store)
        folder.note_job(self._job)
        if not folder.open.exists():  # the results folder may be another command's by now
            print(f"Job {self._job} was given up, and has nothing to do.", flush=True)
            return 1
        if not folder.cancelled.exists():
            try:
                asyncio.run(self._work())
            except (MusterError, OSError) as error:
                self._event_log.note(f"Job {self._job} cannot go on: {error}")
                failure = Failure("environment", str(error))
                self._ending = self._ending or Ending("failed", failure, goes_on=False)
        ending = self._ending or Ending("cancelled", None, goes_on=False)
        if ending.goes_on:
            return 1
        try:
            folder.close(ending.status, ending.failure)
        finally:
            # Whoever follows the job holds the results folder, and sums up there.
            if not lock.holder(store, beating=True):
                finalize_experiment(store, folder, self._secrets, self._event_log)
        return self._exit_status(store)

    def _exit_status(self, store: Store) -> int:
        """For `--dependency=afterok`. `expect` is judged by the job that ends last."""
        manifest = self._request.manifest
        records = stored_records(store, manifest)
        own = (record for record in records if record.id in self._folder.batch.runs)
        if not all(verdict.acceptable(manifest, record) for record in own):
            return 1
        if any(r.status in UNFINISHED and r.id in manifest.chosen for r in records):
            return 0
        return 0 if all(check.passed for check in verdict.judge(store, manifest, records)) else 3

    def _open_by_hand(self, store: Store) -> None:
        folder = self._folder
        for other in open_folders(store):
            if set(other.batch.runs) & set(folder.batch.runs):
                raise InputError(f"the job of {other.path} has these runs. See `muster status`.")
        # A script that is submitted by hand takes the code as it is when its job starts.
        tracker = self._request.tracker(store, self._secrets)
        self._request = dataclasses.replace(self._request, frozen={}).with_frozen(tracker)
        write_request(folder.path.parent, self._request)
        planned = submission.plan_runs(store, self._request, tracker, folder.batch.runs)
        jobs = folder.path.glob(f"{markers.JOB_PREFIX}*")
        for path in (folder.cancelled, folder.path.parent / markers.NOTIFIED, *jobs):
            path.unlink(missing_ok=True)
        with debug.suppress(NoAnswer):
            folder.note_site()
        with submission.enqueued(store, self._request.manifest, planned):
            folder.open.touch()

    async def _work(self) -> None:
        loop, controller = asyncio.get_running_loop(), self._controller
        manifest = self._manifest()
        if not manifest.runs:
            return
        work = asyncio.ensure_future(self._execute(manifest))
        loop.add_signal_handler(signal.SIGTERM, self._terminated.set)
        if name := self._scheduler.warning_signal:
            loop.add_signal_handler(signal.Signals[f"SIG{name}"], self._warn)
        terminated = asyncio.ensure_future(self._terminated.wait())
        async with controller, control.answering(self._folder.path, controller, work.cancel):
            await asyncio.wait([work, terminated], return_when=asyncio.FIRST_COMPLETED)
            if terminated.done():
                work.cancel()
                await self._decide()  # at once, since SIGKILL follows
            with contextlib.suppress(asyncio.CancelledError):
                await work
        # Closing the loop would give SIGTERM back its power to cut the last records short.
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            loop.remove_signal_handler(number)
            signal.signal(number, lambda *_: None)

    async def _execute(self, manifest: Manifest) -> None:
        """The runs' shapes were settled before the queue, from what the job asks for."""
        found = (await self._controller.count_accelerators(manifest))[self._folder.batch.cluster]
        self._idle = {
            run.id: f"The nodes have {found} accelerators each, and ranks_per_node is "
            f"{run.ranks_per_node}. Set `ranks_per_node` or `{self._scheduler.key}.gpus_per_node`."
            for run in manifest.runs
            if run.per_accelerator and run.ranks_per_node < found
        }
        if warning := next(iter(self._idle.values()), None):
            self._event_log.note(f"Warning: {warning}")
        store, request, log = self._folder.store, self._request, self._event_log
        tracker, warning = request.tracker(store, self._secrets), self._scheduler.signal
        context = Context(manifest, self._secrets, store, log, tracker, request.frozen, warning)
        first_runs = self._sweep if request.is_first_try else None
        peers = request.manifest.runs
        await self._controller.execute(context, False, request.keep, first_runs, peers)

    def _sweep(self) -> Iterator[RunRecord]:
        """Also the runs of the command's other jobs, as they stand."""
        return filter(None, map(self._folder.store.load, self._request.manifest.chosen))

    def _manifest(self) -> Manifest:
        """The runs that are left, on the nodes that the job was given."""
        records = self._folder.unfinished()
        for record in records:
            if record.status == "running":  # the job's last life ended without a word
                lifecycle.abandon(record, *endings.meaning(self._scheduler, self._job, "NODE_FAIL"))
                lifecycle.queue(record)
                self._folder.store.save(record)
        manifest = submission.with_runs(self._request.manifest, (record.id for record in records))
        clusters = tuple(
            dataclasses.replace(cluster, hosts=self._hosts, config=None, allocation=self._job)
            for cluster in manifest.clusters
        )
        at_once = self._folder.batch.at_once
        return dataclasses.replace(
            manifest, clusters=clusters, only=None, resume="", parallel=at_once > 1, at_once=at_once
        )

    def _warn(self) -> None:
        assert self._scheduler.signal
        self._event_log.note(
            f"Job {self._job} nears its time limit: SIG{self._scheduler.signal} goes out."
        )
        self._warned = asyncio.ensure_future(self._controller.signal(self._scheduler.signal))

    async def _review(self, record: RunRecord) -> bool:
        """After each attempt: was it the job's end that ended it?"""
        attempt = record.attempts[-1]
        if record.id in self._idle:
            attempt.warnings.append(self._idle[record.id])
        # A program that saves and leaves at the warning exits with 0, like a finished one.
        warned = self._warned is not None and record.id in await self._warned
        cause = record.failure.cause if record.failure else None
        if cause == "host-lost" and record.failure and record.failure.host:
            self._lost.append(record.failure.host)
        if warned or record.status == "cancelled" or cause in ("killed", "host-lost"):
            otherwise = "TIMEOUT" if warned else "NODE_FAIL" if self._is_short() else None
            await _to_its_end(self._decide(otherwise))
        if self._terminated.is_set():
            await _to_its_end(self._decide())
        if self._ending and (warned or record.status != "ok"):
            lifecycle.overrule(record, self._ending.status, self._ending.failure, warned)
            if self._ending.goes_on:
                lifecycle.queue(record)
        return self._ending is not None

    def _is_short(self) -> bool:
        """A scheduler takes minutes to miss a node, and by then all runs would have failed."""
        return len(set(self._lost)) > self._request.manifest.spares and self._folder.may_resubmit()

    async def _decide(self, otherwise: str | None = None) -> None:
        """Set `_ending` if the job is ending, and see that the work goes on if it may.
        `otherwise` is the state to end with, should the scheduler know of no end."""
        async with self._deciding:
            if self._ending:
                return
            await self._pause(self._asked + _ASK_EVERY - time.monotonic())
            state, requeued = await asyncio.to_thread(self._ask)
            if state == "PREEMPTED" and not self._terminated.is_set():
                # A grace time. A job that leaves before it is over would not be requeued.
                await self._pause(_LONGEST_GRACE)
                _, requeued = await asyncio.to_thread(self._ask)
            if state:  # the ranks are signalled first, and the log's notice comes with our signal
                await self._pause(1)
            if self._terminated.is_set():
                state = self._folder.state_in_log(self._job) or state or "CANCELLED"
            if state := state or otherwise:
                self._ending = await asyncio.to_thread(self._end, state, requeued)

    async def _pause(self, seconds: float) -> None:
        """Until SIGTERM at the latest."""
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._terminated.wait(), max(0, seconds))

    def _ask(self) -> tuple[str | None, bool]:
        self._asked = time.monotonic()
        try:
            return self._scheduler.ending(self._job)
        except NoAnswer:
            return None, False

    def _end(self, state: str, requeued: bool) -> Ending:
        down: list[str] = []
        if state == "NODE_FAIL":
            with debug.suppress(NoAnswer):
                down = self._scheduler.down_nodes(self._hosts)
        status, failure = endings.meaning(
            self._scheduler, self._job, state, host=next(iter(down + self._lost[-1:]), None)
        )
        title = self._scheduler.title
        said = failure.message if failure else f"{title} job {self._job} was cancelled."
        if requeued or state == REQUEUED:
            self._event_log.note(f"{said} {title} will start it again.")
            return Ending(status, failure, goes_on=True)
        left = self._folder.unfinished()
        if state in endings.RESUMABLE and left and self._folder.may_resubmit():
            try:
                job = self._folder.submit(self._secrets, after=self._job)
            except (NoAnswer, InputError) as error:
                said += f" It could not be submitted again: {error}"
            else:
                self._event_log.note(f"{said} Job {job} goes on from here.")
                return Ending(status, failure, goes_on=True)
        self._event_log.note(said)
        return Ending(status, failure, goes_on=False)


async def _to_its_end(work: Awaitable[None]) -> None:
    """SIGTERM cancels the runs, and must not cut a resubmission short, to be made twice."""
    task = asyncio.ensure_future(work)
    while not task.done():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.shield(task)
    task.result()
