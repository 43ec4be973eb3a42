"""Where an experiment stands, read from its results folder, and stopping it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from muster.app import control, plan
from muster.app.batch.finalize import finalize_experiment
from muster.app.batch.job_folder import (
    job_folders,
    live_jobs,
    open_folders,
    poll,
    refuse_colleagues_jobs,
    title_of,
    users_of,
)
from muster.app.batch.queue import Queue
from muster.app.batch.visibility import GIVE_UP
from muster.app.event_log import log_count
from muster.app.request import RunRequest, carried_secrets
from muster.app.result import Runs, stored_records, write_result
from muster.backends.scheduler import NoAnswer, QueuedJob
from muster.core import debug, lifecycle
from muster.core.codec import to_plain
from muster.core.errors import InputError, MusterError
from muster.core.files import last_bytes
from muster.core.lifecycle import UNFINISHED
from muster.core.manifest import Manifest
from muster.core.observer import Observer
from muster.core.record import RunRecord
from muster.results import tables, verdict
from muster.results.live import Progress, progress
from muster.results.rows import Row
from muster.store import lock
from muster.store.files import Store
from muster.store.markers import PLAN, FolderState, Seen, folder_state

_LAST_BYTES = 1 << 14


@dataclass
class State(Runs):
    """`dead` is a controller that ended before it had summed up. `unknown` is one in a batch job,
    while the scheduler cannot be asked or does not show the job."""

    controller: FolderState
    detail: str  # the same, as a sentence
    out: str
    runs: list[RunRecord]
    exit_status: int = 0  # 0 while it goes on, and then that of `muster run`
    summary: str = ""
    jobs: list[QueuedJob] = field(default_factory=list)
    progress: dict[str, Progress] = field(default_factory=dict)  # of the runs in progress
    stacks: str | None = None
    remote: str | None = None  # HOST:DIR, if the controller is on another host

    @property
    def live(self) -> bool:
        return self.controller not in ("finished", "dead")

    def __repr__(self) -> str:
        return f"<State of {self.out}: {self.controller}. {self.summary}>"

    def records(self) -> list[Row]:
        if self.remote and (self.live or self.out == self.remote):
            raise MusterError(
                f"the records are in {self.remote}. They come back when the experiment has ended, "
                "to the results folder on the machine that started it."
            )
        return super().records()

    def to_json(self) -> dict[str, Any]:
        """The document that --json prints."""
        runs = [
            tables.run_document(record) | {"progress": to_plain(self.progress.get(record.id))}
            for record in self.runs
        ]
        names = ("controller", "detail", "out", "remote", "exit_status", "jobs", "stacks")
        return {"runs": runs} | {name: to_plain(getattr(self, name)) for name in names}


def look(store: Store, stacks: bool = False) -> State:
    state = _of_jobs(store) or _of_controller(store)
    manifest = manifest_of(store)
    checks = [] if state.live else verdict.judge(store, manifest, state.runs)
    state.summary = verdict.summary(state.runs, checks)
    if not state.live:
        judged = verdict.exit_status(manifest, state.runs, checks)
        state.exit_status = 1 if state.controller == "dead" else judged
    for record in state.runs:
        if record.status == "running" and (latest := _progress(store, record)):
            state.progress[record.id] = latest
    if stacks:
        state.stacks = _stacks(store) or "No run is in progress."
    return state


def cancel(store: Store, observer: Observer, force: bool = False) -> State:
    """Returns once nothing of the experiment is running or queued. `force` also gives up the batch
    jobs that cannot be seen from here."""
    manifest = manifest_of(store)
    folders = job_folders(store)
    refuse_colleagues_jobs(folders)
    queue = Queue(observer)
    jobs = queue.now(folders)
    for where in filter(None, (folder.out_of_sight(jobs) for folder in folders)):
        if not force:
            raise MusterError(f"{where} Nothing was cancelled: cancel it there. {GIVE_UP}")
        observer.note(f"{where} It is given up, and does nothing if it starts.")
    if busy := [folder for folder in folders if folder.is_busy(jobs)]:
        ours = live_jobs(busy, jobs)  # only for those is `on_finish` known to be this user's
        queue.cancel(busy)
        if not ours:
            write_result(store, RunRequest(manifest), stored_records(store, manifest))
        elif not lock.holder(store, beating=True):
            finalize_experiment(
                store, busy[-1], carried_secrets(busy[-1].request.manifest), observer
            )
    elif lock.holder(store):
        control.cancel(store)
    else:
        observer.note("Nothing was running.")
    return look(store)


def manifest_of(store: Store) -> Manifest:
    if manifest := store.load_manifest():
        return manifest
    if lock.holder(store):
        raise MusterError(f"the controller of {store.root} is still connecting. Try again soon.")
    inner = sorted(path.parent for path in store.root.glob(f"*/{store.manifest_file.name}"))
    hint = f"Did you mean {inner[0]}?" if inner else "Name the --out of `muster run`."
    raise InputError(f"no experiment has started in {store.root}. {hint}")


def _of_jobs(store: Store) -> State | None:
    """None if no job is at work. Those that ended without a word get their result here."""
    if not (folders := open_folders(store)):
        return None
    manifest, out = manifest_of(store), str(store.root)
    try:
        if absent := [f.scheduler.command for f in folders if not f.scheduler.is_installed()]:
            raise NoAnswer(f"there is no {absent[0]} on this machine's PATH")
        queue = poll(folders, users_of(folders))
    except NoAnswer as error:
        detail = f"{title_of(folders)} does not answer, so this is only the last that was recorded"
        sites = sorted({f" The job went to {f.site_name(s)}." for f in folders if (s := f.site())})
        detail = f"{detail}: {error}".rstrip(".") + "." + "".join(sites)
        state = folder_state(Seen(open_jobs=True, out_of_sight=True))
        return State(state, detail, out, stored_records(store, manifest))
    unlisted = [f for f in folders if not live_jobs([f], queue) and f.open.exists()]
    seen = {folder: folder.jobs() for folder in unlisted}
    unseen = {folder: where for folder in unlisted if (where := folder.out_of_sight(queue))}
    if gone := [folder for folder in unlisted if folder not in unseen]:
        # A command that holds the folder is about to submit them, or to close them itself.
        with debug.suppress(InputError), lock.claim(store, shared=True):
            for folder in gone:
                if folder.jobs() == seen[folder]:  # or one was submitted since the question
                    folder.close_as_ended(queue)
            write_result(store, RunRequest(manifest), stored_records(store, manifest))
    if not open_folders(store):
        return None
    jobs = live_jobs(folders, queue)
    records, said = stored_records(store, manifest), [f"{job}." for job in jobs]
    if unseen:
        said += [*unseen.values(), "The runs are as last recorded.", GIVE_UP]
    detail = " ".join(said) or "No job is in the queue at this moment."
    started = any(job.state != "PENDING" for job in jobs)
    state = folder_state(Seen(open_jobs=True, out_of_sight=bool(unseen), job_started=started))
    return State(state, detail, out, records, jobs=jobs)


def _of_controller(store: Store) -> State:
    # In this order, so that a controller that ends meanwhile is not taken for a dead one.
    holder = lock.holder(store)
    out, records = str(store.root), plan.current_records(store, manifest_of(store))
    state = folder_state(Seen(held=bool(holder), plan=(store.root / PLAN).exists()))
    if state == "running":
        return State(state, f"The controller is running: {holder}.", out, records)
    if state == "finished":
        return State(state, "The experiment has ended.", out, records)
    for record in records:
        if record.attempts and record.status in UNFINISHED:
            lifecycle.abandon(record, "cancelled", None)
    who = f" ({last})" if (last := lock.last_holder(store)) else ""
    detail = f"The controller{who} is dead. The same `muster run` goes on from here."
    return State(state, detail, out, records)


def _stacks(store: Store) -> str:
    stores = [folder.store for folder in open_folders(store)] or [store]
    return "\n".join(filter(None, map(control.ask_for_stacks, filter(lock.holder, stores))))


def _progress(store: Store, record: RunRecord) -> Progress | None:
    for rank in (0, log_count(record.run) - 1):
        log = store.log(record.id, record.attempts[-1].number, rank)
        with debug.suppress(OSError), log.open("rb") as file:
            text = last_bytes(file, _LAST_BYTES).decode(errors="replace")
            if latest := progress(text, record.run.metrics):
                return latest
    return None
