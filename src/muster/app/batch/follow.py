"""`muster run` with a scheduler: submit the jobs or find them again, and follow them."""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
from collections.abc import Iterator, Mapping

from muster import backends
from muster.app import tables
from muster.app.batch import endings, submission
from muster.app.batch.finalize import finalize_experiment
from muster.app.batch.job_folder import (
    JobFolder,
    in_use,
    job_folders,
    live_jobs,
    refuse_colleagues_jobs,
    refuse_unseen_jobs,
)
from muster.app.batch.queue import Queue
from muster.app.event_log import EventLogReader
from muster.app.hangup import Hangup
from muster.app.plan import forget_plan
from muster.app.request import RunRequest, write_request
from muster.app.result import Result, notify, stored_records, write_result
from muster.backends.scheduler import QueuedJob
from muster.core.errors import InputError
from muster.core.lifecycle import UNFINISHED
from muster.core.manifest import Manifest
from muster.core.mask import Mask
from muster.core.observer import Observer
from muster.core.record import RunRecord
from muster.core.text import count
from muster.engine.context import Context
from muster.engine.prerequisites import Prerequisites
from muster.engine.recheck import Recheck
from muster.engine.resume import FINISHED, SETTLED, announce, look_up, settle
from muster.engine.steps import login_steps
from muster.fleet.interrupts import run_interruptibly
from muster.store import lock
from muster.store.files import Store
from muster.store.markers import SUBMITTING

_LOOK_EVERY = 0.1  # at files, which costs the scheduler nothing


class Follower:
    def __init__(
        self,
        store: Store,
        request: RunRequest,
        secrets: Mapping[str, str],
        observer: Observer,
        hangup: Hangup,
    ) -> None:
        self._store = store
        self._request = request
        self._secrets = secrets
        self._observer = observer
        self._hangup = hangup
        self._queue = Queue(observer, hangup.sleep)
        self._folders: list[JobFolder] = []
        self._shared: list[JobFolder] = []  # of earlier commands, with runs that this one has too
        self._events = EventLogReader(store, observer, [])
        self._shown: dict[str, str] = {}
        self._awaited: dict[JobFolder, list[str]] = {}
        self._claims = contextlib.ExitStack()
        self._rival: lock.InUse | None = None  # while another command holds the folder

    def run(self) -> Result:
        """Ctrl-C cancels the jobs."""
        with self._claims:
            try:
                self._begin()
                self._follow()
            except KeyboardInterrupt:
                self._cancel()
                return self._sum_up(cut=True)
            return self._sum_up()

    def submit(self) -> None:
        """Leave the jobs to themselves."""
        with self._claims:
            try:
                self._begin()
            except KeyboardInterrupt:
                self._cancel()
                raise
            if not any(folder.open.exists() or folder in self._awaited for folder in self._folders):
                self._sum_up()

    def _begin(self) -> None:
        scheduler = backends.scheduler_of(self._request.manifest.clusters[0])
        if scheduler and not scheduler.is_installed():
            raise InputError(
                f"there is no {scheduler.command} on this machine's PATH. Work on a login node, or "
                f"name one with `{scheduler.key}: {{login: HOST}}`."
            )
        with _one_at_a_time(self._store, self._hangup):
            self._claim()
            if not self._join():
                self._submit()

    def _sum_up(self, cut: bool = False) -> Result:
        store, request = self._store, self._request
        if self._folders:
            first = self._folders[0]
            return finalize_experiment(store, first, self._secrets, self._observer, request, cut)
        request = tables.grown(store, request)
        # Interrupted before it had jobs, it has changed nothing.
        result = write_result(
            store, request, [] if cut else stored_records(store, request.manifest), cut
        )
        if not cut:
            notify(request.manifest, result, self._secrets, self._observer)
        return result

    def _claim(self) -> None:
        """The command of a lost terminal can live on for hours. A second one then only watches."""
        try:
            self._claims.enter_context(lock.claim(self._store, shared=True))
            self._rival = None
        except lock.InUse as error:
            self._rival = error

    def _join(self) -> bool:
        """Find the jobs that are at work in this folder, and close what dead ones left open."""
        folders = job_folders(self._store)
        refuse_colleagues_jobs(folders)
        queue = self._queue.now(folders)
        refuse_unseen_jobs(folders, queue)
        live = live_jobs(folders, queue)
        if not live:
            if self._rival and not self._request.add:
                raise self._rival
            for folder in (folder for folder in folders if folder.open.exists()):
                folder.close_as_ended(queue)
            self._queue.wait_for_ranks(folders, queue)
            return False
        busy = [folder for folder in folders if folder.is_busy(queue)]
        request, last = self._request, self._store.load_manifest()
        covered = {run for folder in busy for run in folder.request.manifest.chosen}
        if not covered >= request.manifest.chosen:
            # The code that was sent to a login node stays as it is while jobs use it.
            if request.fresh or request.manifest.resume or request.checkout or not last:
                raise in_use(self._store, busy, live)
            if why := tables.obstacle(last, request.manifest):
                raise InputError(f"{in_use(self._store, busy, live)} None can be added: {why}.")
            self._add(last, busy)
            return True
        if request.add:
            busy = [f for f in busy if not request.manifest.chosen.isdisjoint(f.batch.runs)]
        self._take(busy)
        self._observer.note(f"Picking up {count(len(live), 'job')} from the queue.")
        records = stored_records(self._store, self._request.manifest)
        self._observer.planned(
            [record for record in records if record.status in UNFINISHED],
            [record for record in records if record.status not in UNFINISHED],
        )
        self._look_at(queue)
        self._events.catch_up(records)
        return True

    def _add(self, last: Manifest, busy: list[JobFolder]) -> None:
        """The runs that no job has get jobs of their own. Ctrl-C cancels only those."""
        manifest = self._request.manifest
        taken = {run for folder in busy for run in folder.batch.runs}
        whole = tables.merged(last, manifest)
        new = tuple(run for run in whole.runs if run.id in manifest.chosen - taken)
        self._observer.note(f"Adding to the sweep that is going on in {self._store.root}.")
        tracker = self._request.tracker(self._store, self._secrets)
        request = self._request.with_frozen(tracker)
        first = next(iter(busy[0].request.frozen.values()))
        added = dataclasses.replace(manifest, runs=new, only=None)
        frozen = tables.beside(first, new, request, tracker)
        self._submit(dataclasses.replace(request, manifest=added, frozen=frozen), whole)
        self._shared = [f for f in busy if not manifest.chosen.isdisjoint(f.batch.runs)]

    def _submit(self, added: RunRequest | None = None, whole: Manifest | None = None) -> None:
        store, observer, request = self._store, self._observer, added or self._request
        if not (added or self._rival):
            store.remove_scratch()
            forget_plan(store)
        tracker = request.tracker(store, self._secrets)
        request = request.with_frozen(tracker)
        if not added:
            request = self._request = tables.with_earlier_rows(store, request, tracker)
        manifest = request.manifest
        context = Context(manifest, self._secrets, store, observer, tracker, request.frozen)
        planned = look_up(manifest, store, tracker, request.frozen, request.fresh)
        run_interruptibly(Recheck(context).before_the_queue(planned, request.keep))
        for one in planned:
            settle(one, manifest.name, request.frozen, request.keep)
        to_run = [one.record.run for one in planned if one.plan not in SETTLED]
        run_interruptibly(Prerequisites(context).before_the_queue(to_run))
        request = submission.divide(request, planned)
        if request.batches and (scheduler := backends.scheduler_of(manifest.clusters[0])):
            # What a script asks for depends on the cluster's nodes.
            self._take(
                self._queue.insist(scheduler.title, lambda: submission.stage(store, request))
            )
        for record in (one.record for one in planned if one.is_taken_as_stored):
            Mask.store(store.folder(record.id), record.run, self._secrets)
        with submission.enqueued(store, whole or manifest, planned):
            announce(planned, store, observer)
            for folder in self._folders:
                folder.open.touch()
            training = [one.record for one in planned if one.plan not in (*SETTLED, *FINISHED)]
            if not self._prepare(context, request, training):
                return
            try:
                for folder in self._folders:
                    if not folder.cancelled.exists():  # by `muster cancel`, during a login step
                        self._send(folder)
            except InputError:
                if any(folder.jobs() for folder in self._folders):
                    self._queue.cancel(self._folders)
                shutil.rmtree(self._folders[0].path.parent, ignore_errors=True)
                raise

    def _prepare(self, context: Context, request: RunRequest, records: list[RunRecord]) -> bool:
        """Run the steps with `on: login`. If one fails, so do the runs, and none is submitted."""
        records = [r for r in records if any(step.on == "login" for step in r.run.before)]
        if not records:
            return True
        try:
            failure = run_interruptibly(login_steps(context, records))
        finally:
            tracker, frozen = context.tracker, request.frozen
            frozen.update({r.id: tracker.after_local_steps(r.run, frozen[r.id]) for r in records})
        write_request(self._folders[0].path.parent, request)
        for folder in self._folders if failure else ():
            folder.close("failed", failure)
        return not failure

    def _take(self, folders: list[JobFolder]) -> None:
        self._folders = folders
        self._events = EventLogReader(self._store, self._observer, [f.event_log for f in folders])

    def _send(self, folder: JobFolder) -> None:
        job = self._queue.submit(folder, self._secrets)
        batch = folder.batch
        size = f"{count(len(batch.runs), 'run')} on {count(batch.nodes, 'node')}"
        self._observer.note(f"Submitted job {job}: {size}.")

    def _follow(self) -> None:
        waiting = [*self._folders, *self._shared]
        # One that was submitted by hand opens its folder only when it starts.
        while waiting := [f for f in waiting if f.open.exists() or self._by_hand(f)]:
            self._events.listen()
            if (queue := self._queue.if_due(self._folders or waiting)) is not None:
                self._look_at(queue)
            self._hangup.sleep(_LOOK_EVERY)
        if cut := [folder for folder in self._folders if folder.was_signalled()]:
            self._queue.wait_for_ranks(cut, self._queue.now(cut))
        self._tell_the_rest()

    def _by_hand(self, folder: JobFolder) -> bool:
        return any(job not in folder.jobs() for job in self._awaited.get(folder, ()))

    def _look_at(self, queue: list[QueuedJob]) -> None:
        for folder in (*self._folders, *self._shared):
            live = [job for job in folder.own(queue) if job.live]
            self._awaited[folder] = [job.id for job in live]
            for job in live:
                # The estimate of the start moves all the time, and is no news by itself.
                if self._shown.get(job.id) != (news := f"{job.state} {job.reason}"):
                    self._shown[job.id] = news
                    self._observer.note(f"{job}.")
                    self._queue.soon()
            if where := folder.out_of_sight(queue):
                if self._shown.get(str(folder.path)) != where:
                    self._shown[str(folder.path)] = where
                    self._observer.note(f"{where} Following it through its files.")
            elif not live and folder.open.exists():
                self._vanished(folder, queue)

    def _vanished(self, folder: JobFolder, queue: list[QueuedJob]) -> None:
        """Its job has ended, and its controller never had the chance to say so."""
        if self._rival:
            self._claim()
        if self._rival:
            return None
        self._events.listen()
        if not folder.unfinished():  # NFS may still show an `open` that the job has removed
            return folder.open.unlink(missing_ok=True)
        state, status, failure = folder.ending(queue)
        said = failure.message if failure else "The job was cancelled."
        unsent = not folder.jobs() and not folder.cancelled.exists()
        if not unsent:
            self._observer.note(f"{said} {failure.advice if failure else ''}".rstrip())
        if unsent or (state in endings.RESUMABLE and folder.may_resubmit()):
            try:
                return self._send(folder)
            except InputError as error:
                self._observer.note(str(error))
        return folder.close(status, failure)

    def _cancel(self) -> None:
        if not self._folders:
            return
        self._observer.note("Cancelling.")
        try:
            self._queue.cancel(self._folders)
        except KeyboardInterrupt:
            self._observer.note(
                "Not waiting any longer. `muster status` tells if the jobs have gone."
            )
        self._tell_the_rest()

    def _tell_the_rest(self) -> None:
        self._events.listen()
        for run in (run for folder in self._folders for run in folder.batch.runs):
            if record := self._store.load(run):
                self._events.finished(record)


@contextlib.contextmanager
def _one_at_a_time(store: Store, hangup: Hangup) -> Iterator[None]:
    """Commands that add runs hold the folder together, but must not submit at the same time."""
    lock.mark(store)
    turn = Store(store.root)
    turn.claim_file = store.root / SUBMITTING
    turn.claim_file.touch()
    with contextlib.ExitStack() as stack:
        while True:
            try:
                stack.enter_context(lock.claim(turn, shared=True))
                break
            except lock.InUse:
                hangup.sleep(_LOOK_EVERY)
        yield
