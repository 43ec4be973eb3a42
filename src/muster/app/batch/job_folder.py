"""The folder of each batch job, under jobs/ in the results folder.

The scheduler knows a job by this folder, so the queue itself says which jobs belong to a results
folder, whoever submitted them. The file `open` stays until its runs have their final status.
"""

from __future__ import annotations

import functools
import json
import os
import pwd
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from muster import backends
from muster.app.batch import endings
from muster.app.batch.visibility import GIVE_UP, out_of_sight
from muster.app.request import BatchPlan, RunRequest, carry, read_request
from muster.backends.scheduler import ENDED, REQUEUED, NoAnswer, QueuedJob, Scheduler, Site
from muster.core import debug, lifecycle
from muster.core.codec import from_plain, to_plain
from muster.core.errors import InputError
from muster.core.files import last_bytes, write_text
from muster.core.lifecycle import UNFINISHED
from muster.core.record import Failure, RunRecord, Status
from muster.results.evaluation import evaluate
from muster.store import markers
from muster.store.files import JOBS, Store

BEGINS = "Muster takes over"  # a requeued job appends to its log, and this line parts the lives


class JobFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.event_log = path / "events.jsonl"
        self.open = path / markers.OPEN
        self.cancelled = path / markers.CANCELLED
        self._site = path / "cluster.json"

    @functools.cached_property
    def request(self) -> RunRequest:
        return read_request(self.path.parent)

    @functools.cached_property
    def batch(self) -> BatchPlan:
        return next(batch for batch in self.request.batches if batch.name == self.path.name)

    @functools.cached_property
    def scheduler(self) -> Scheduler:
        return _schedulers(self.path.parent)[self.path.name]

    @property
    def script(self) -> Path:
        return self.path / self.scheduler.script_name

    @functools.cached_property
    def store(self) -> Store:
        """The results folder as this job's controller has it. Other jobs work there too, so what
        speaks of all of a controller's runs goes to the job's own folder."""
        store = Store(self.path.parents[2])
        store.claim_file = self.path / store.claim_file.name
        store.manifest_file = self.path / store.manifest_file.name
        store.results_csv = self.path / store.results_csv.name
        return store

    def jobs(self) -> list[str]:
        """The first job, and each resubmission."""
        names = (path.name for path in self.path.glob(f"{markers.JOB_PREFIX}*"))
        return sorted((name.removeprefix(markers.JOB_PREFIX) for name in names), key=_by_age)

    def note_job(self, job: str) -> None:
        (self.path / f"{markers.JOB_PREFIX}{job}").touch()

    def site(self) -> Site | None:
        """The cluster that its jobs went to, if that was recorded."""
        try:
            return from_plain(Site, json.loads(self._site.read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def site_name(self, site: Site) -> str:
        known = {f"{self.scheduler.server} on": site.controller, "reached from": site.login}
        hosts = ", ".join(f"{words} {host}" for words, host in known.items() if host)
        return f"cluster {site.name}" + (f" ({hosts})" if hosts else "")

    def note_site(self) -> None:
        """Record the cluster that is reached from here. Raises NoAnswer during an outage."""
        self._site.unlink(missing_ok=True)
        try:
            if here := self.scheduler.site():
                self._save_site(here)
        except NoAnswer as error:
            if error.may_pass:
                raise

    def _save_site(self, site: Site) -> None:
        write_text(self._site, json.dumps(to_plain(site)) + "\n")

    def _sent_to(self, cluster: str) -> None:
        """A federation, or a site's wrapper, may choose another cluster."""
        if not (site := self.site()) or site.name != cluster:
            self._save_site(Site(cluster))

    def owner(self) -> int:
        """The user whose jobs these are."""
        try:
            return self.open.stat().st_uid
        except OSError:
            return os.getuid()

    def may_resubmit(self) -> bool:
        return len(self.jobs()) <= self.request.manifest.resubmit and not self.cancelled.exists()

    def own(self, queue: Iterable[QueuedJob]) -> list[QueuedJob]:
        """Its jobs in `queue`, oldest first."""
        return sorted((job for job in queue if self.is_at(job.folder)), key=lambda j: _by_age(j.id))

    def is_busy(self, queue: list[QueuedJob]) -> bool:
        return self.open.exists() or bool(live_jobs([self], queue))

    def is_at(self, path: str) -> bool:
        """The folder may have another path elsewhere."""
        if Path(path).parts[-2:] != self.path.parts[-2:]:
            return False
        return not os.path.isdir(path) or self.path.samefile(path)

    def out_of_sight(self, queue: Iterable[QueuedJob]) -> str | None:
        """Where its job may still be, if `queue` shows neither that it lives nor that it ended."""
        own = self.own(queue)
        if not self.open.exists() or any(job.live for job in own):
            return None
        return out_of_sight(self, listed=any(job.id in self.jobs()[-1:] for job in own))

    def submit(self, secrets: Mapping[str, str], after: str | None = None) -> str:
        if not self.jobs():
            self.note_site()  # first, since the answer may be lost
        job = self.scheduler.submit(self.script, carry(secrets), after, self._sent_to)
        self.note_job(job)
        return job

    def log(self, job: str) -> str | None:
        """The end of what the job wrote since it last started; None if it has no log."""
        try:
            with (self.path / self.scheduler.log_name(job)).open("rb") as file:
                return last_bytes(file, 1 << 16).decode(errors="replace").rpartition(BEGINS)[2]
        except OSError:
            return None

    def state_in_log(self, job: str) -> str | None:
        return self.scheduler.state_in_log(self.log(job) or "")

    def was_signalled(self) -> bool:
        """Whether the scheduler has told its last job to end."""
        return any(map(self.state_in_log, self.jobs()[-1:]))

    def unfinished(self) -> list[RunRecord]:
        records = map(self.store.load, self.batch.runs)
        return [record for record in records if record and record.status in UNFINISHED]

    def ending(self, queue: Iterable[QueuedJob]) -> tuple[str | None, Status, Failure | None]:
        """For when none of its jobs is left: the last one's state, and what that means."""
        listed = {job.id: job.state for job in self.own(queue)}
        job = max([*listed, *self.jobs()], key=_by_age, default=None)
        if job is None:
            return None, "cancelled", None
        noticed = self.state_in_log(job)
        state = listed.get(job) or self._accounted_end(job)
        if listed.get(job) == "FAILED":  # accounting may know why
            state = self._accounted_end(job) or state
        if noticed == "OUT_OF_MEMORY" and state in ("CANCELLED", "FAILED"):
            state = noticed
        # A job that was cancelled while it waited for its second start has left no notice of that.
        state = state or ("CANCELLED" if noticed == REQUEUED else noticed)
        return state, *endings.meaning(self.scheduler, job, state, self.log(job))

    def accounted(self, job: str) -> QueuedJob | None:
        """Many sites keep no accounts, and say so as if they did not answer."""
        try:
            return self.scheduler.accounted(job)
        except NoAnswer:
            return None

    def _accounted_end(self, job: str) -> str | None:
        """On another cluster, another job has the same id."""
        found = self.accounted(job)
        if found and found.state in ENDED and (not found.folder or self.is_at(found.folder)):
            return found.state
        return None

    def close(self, status: Status, failure: Failure | None) -> None:
        """Give the unfinished runs their final status."""
        for record in self.unfinished():
            lifecycle.abandon(record, status, failure)
            evaluate(self.store, record, self.request.manifest.expect)
        self.open.unlink(missing_ok=True)

    def close_as_ended(self, queue: Iterable[QueuedJob]) -> None:
        self.close(*self.ending(queue)[1:])


def _by_age(job: str) -> tuple[int, str]:
    return len(job), job


@functools.cache
def _schedulers(submission: Path) -> dict[str, Scheduler]:
    """By the name of each job's folder. A sweep has many, and they share one large request."""
    request = read_request(submission)
    found = [backends.scheduler_of(cluster) for cluster in request.manifest.clusters]
    return {plan.name: one for plan in request.batches if (one := found[plan.cluster])}


def job_folders(store: Store) -> list[JobFolder]:
    scripts = store.root.glob(f"{JOBS}/*/*/job.*")
    return [JobFolder(path) for path in sorted({script.parent for script in scripts})]


def title_of(folders: Iterable[JobFolder]) -> str:
    return " or ".join(sorted({folder.scheduler.title for folder in folders}))


def poll(folders: Iterable[JobFolder], users: Sequence[int]) -> list[QueuedJob]:
    """One question to each scheduler that these folders use, if it is installed here."""
    jobs: list[QueuedJob] = []
    for group in by_queue(folders):
        scheduler = group[0].scheduler
        try:
            jobs += scheduler.poll(users) if scheduler.is_installed() else []
        except NoAnswer as error:
            # The cluster of old jobs may be gone, and that of a dry run may be misspelt.
            if error.may_pass or not scheduler.cluster or any(f.open.exists() for f in group):
                raise
    return list(dict.fromkeys(jobs))  # a cluster may be reached with and without its name


def by_queue(folders: Iterable[JobFolder]) -> list[list[JobFolder]]:
    groups: dict[tuple[str, str | None], list[JobFolder]] = {}
    for folder in folders:
        groups.setdefault((folder.scheduler.key, folder.scheduler.cluster), []).append(folder)
    return list(groups.values())


def open_folders(store: Store) -> list[JobFolder]:
    return [folder for folder in job_folders(store) if folder.open.exists()]


def live_jobs(folders: Iterable[JobFolder], queue: list[QueuedJob]) -> list[QueuedJob]:
    """A job whose controller has closed its folder is only winding up."""
    return [
        job
        for folder in folders
        for job in folder.own(queue)
        if job.live and (folder.open.exists() or job.id not in folder.jobs())
    ]


def users_of(folders: Iterable[JobFolder]) -> list[int]:
    """Whose jobs to ask for: in a project's results folder they may be a colleague's."""
    users = {os.getuid()}
    for folder in folders:
        with debug.suppress(KeyError):  # a scheduler may refuse a user that it does not know
            users.add(pwd.getpwuid(folder.owner()).pw_uid)
    return sorted(users)


def refuse_colleagues_jobs(folders: list[JobFolder]) -> None:
    """They are not in this user's queue, and so would pass for jobs that have ended."""
    others = [user for user in users_of(folders) if user != os.getuid()]
    if others and (jobs := live_jobs(folders, poll(folders, others))):
        raise InputError(
            f"{_named(folders, jobs)} of another user is working in "
            f"{folders[0].store.root}. `muster status` and `muster logs` show it, but only that "
            "user can pick it up or cancel it."
        )


def refuse_unseen_jobs(folders: Iterable[JobFolder], queue: list[QueuedJob]) -> None:
    """A new job would share its run folders with one that may still be alive."""
    for folder in folders:
        if where := folder.out_of_sight(queue):
            raise InputError(
                f"{where} It may still be working in {folder.store.root}, so nothing is started. "
                f"Type this command on that cluster, or choose another --out. {GIVE_UP}"
            )


def refuse_live_jobs(store: Store) -> None:
    folders = open_folders(store)
    refuse_colleagues_jobs(folders)
    queue = poll(folders, users_of(folders))
    if jobs := live_jobs(folders, queue):
        raise in_use(store, folders, jobs)
    refuse_unseen_jobs(folders, queue)
    for folder in folders:
        with debug.suppress(OSError):
            folder.close_as_ended(queue)


def in_use(store: Store, folders: list[JobFolder], jobs: list[QueuedJob]) -> InputError:
    return InputError(
        f"{_named(folders, jobs)} is still working in {store.root}, on other runs than these. "
        "Wait for it, stop it with `muster cancel`, or choose another --out."
    )


def _named(folders: list[JobFolder], jobs: list[QueuedJob]) -> str:
    return f"{title_of(folders)} job {', '.join(job.id for job in jobs)}"
