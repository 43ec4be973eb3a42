"""The folder of each Slurm job, under jobs/ in the results folder.

It is the job's working folder too, so Slurm's queue itself says which jobs belong to a results
folder, whoever submitted them. The file `open` stays until its runs have their final status.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pwd
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from muster.core.errors import InputError
from muster.core.record import Failure, RunRecord, Status
from muster.detached.order import JOBS, SECRETS_VARIABLE, Order, Share, carry, read_order
from muster.results.evaluation import evaluate
from muster.results.store import Store
from muster.slurm import client, endings
from muster.slurm.client import Job
from muster.slurm.script import LOG_NAME

UNFINISHED = ("pending", "queued", "running")
BEGINS = "Muster takes over"  # a requeued job appends to its log, and this line parts the lives


class ShareFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.script = path / "job.sbatch"
        self.journal = path / "events.jsonl"
        self.open = path / "open"
        self.cancelled = path / "cancelled"  # so that no new job takes the last one's place

    @functools.cached_property
    def order(self) -> Order:
        return read_order(self.path.parent)

    @functools.cached_property
    def share(self) -> Share:
        return next(share for share in self.order.shares if share.name == self.path.name)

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
        return sorted((path.name[4:] for path in self.path.glob("job-[0-9]*")), key=int)

    def note_job(self, job: str) -> None:
        (self.path / f"job-{job}").touch()

    def may_resubmit(self) -> bool:
        return len(self.jobs()) <= self.order.manifest.resubmit and not self.cancelled.exists()

    def own(self, queue: Iterable[Job]) -> list[Job]:
        """Its jobs in `queue`, oldest first. The folder may have another path elsewhere."""
        named = (job for job in queue if Path(job.folder).parts[-2:] == self.path.parts[-2:])
        mine = (j for j in named if not os.path.isdir(j.folder) or self.path.samefile(j.folder))
        return sorted(mine, key=lambda job: int(job.id))

    def submit(self, secrets: Mapping[str, str], after: str | None = None) -> str:
        slurm = self.order.manifest.clusters[self.share.cluster].slurm
        assert slurm
        export = slurm.option("export") or "ALL"
        named = [name for name in export.split(",") if name not in ("NONE", "NIL")]
        flags = ["--export=" + ",".join(named if "ALL" in named else [*named, SECRETS_VARIABLE])]
        flags += [f"--dependency=afterany:{after}"] if after else []
        job = client.submit(self.script, carry(secrets), flags)
        self.note_job(job)
        return job

    def log(self, job: str) -> str | None:
        """The end of what the job wrote since it last started; None if it has no log."""
        try:
            with (self.path / LOG_NAME.replace("%j", job)).open("rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - (1 << 16)))
                return file.read().decode(errors="replace").rpartition(BEGINS)[2]
        except OSError:
            return None

    def unfinished(self) -> list[RunRecord]:
        records = map(self.store.load, self.share.runs)
        return [record for record in records if record and record.status in UNFINISHED]

    def ending(self, queue: Iterable[Job]) -> tuple[str | None, Status, Failure | None]:
        """For when none of its jobs is left: the last one's state, and what that means."""
        listed = {job.id: job.state for job in self.own(queue)}
        job = max([*listed, *self.jobs()], key=int, default=None)
        if job is None:
            return None, "cancelled", None
        log = self.log(job)
        noticed = endings.state_in_log(log or "")
        state = listed.get(job) or client.accounted([job]).get(job)
        if noticed == "OUT_OF_MEMORY" and state in ("CANCELLED", "FAILED"):
            state = noticed
        # A job that was cancelled while it waited for its second start has left no notice of that.
        state = state or ("CANCELLED" if noticed == endings.REQUEUED else noticed)
        return state, *endings.meaning(job, state, log)

    def close(self, status: Status, failure: Failure | None) -> None:
        """Give the unfinished runs their final status."""
        for record in self.unfinished():
            end_record(record, status, failure)
            evaluate(self.store, record, self.order.manifest.expect)
        self.open.unlink(missing_ok=True)


def end_record(record: RunRecord, status: Status, failure: Failure | None) -> None:
    record.status, record.failure = status, failure
    if record.attempts and record.attempts[-1].status == "running":
        record.attempts[-1].status, record.attempts[-1].failure = status, failure


def share_folders(store: Store) -> list[ShareFolder]:
    return [
        ShareFolder(script.parent) for script in sorted(store.root.glob(f"{JOBS}/*/*/*.sbatch"))
    ]


def open_folders(store: Store) -> list[ShareFolder]:
    return [folder for folder in share_folders(store) if folder.open.exists()]


def live_jobs(folders: Iterable[ShareFolder], queue: list[Job]) -> list[Job]:
    """A job whose controller has closed its folder is only winding up."""
    return [
        job
        for folder in folders
        for job in folder.own(queue)
        if job.live and (folder.open.exists() or job.id not in folder.jobs())
    ]


def users_of(folders: Iterable[ShareFolder]) -> list[int]:
    """Whose jobs to ask for: in a project's results folder they may be a colleague's."""
    users = {os.getuid()}
    for folder in folders:
        with contextlib.suppress(OSError, KeyError):  # squeue refuses a user that it does not know
            users.add(pwd.getpwuid(folder.open.stat().st_uid).pw_uid)
    return sorted(users)


def refuse_colleagues_jobs(folders: list[ShareFolder]) -> None:
    """They are not in this user's queue, and so would pass for jobs that have ended."""
    others = [user for user in users_of(folders) if user != os.getuid()]
    if others and (jobs := live_jobs(folders, client.queue(others))):
        raise InputError(
            f"Slurm job {', '.join(job.id for job in jobs)} of another user is working in "
            f"{folders[0].store.root}. `muster status` and `muster logs` show it, but only that "
            "user can pick it up or cancel it."
        )


def refuse_live_jobs(store: Store) -> None:
    folders = open_folders(store)
    if not folders or not shutil.which("squeue"):
        return
    refuse_colleagues_jobs(folders)
    queue = client.queue()
    if jobs := live_jobs(folders, queue):
        raise in_use(store, jobs)
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.close(*folder.ending(queue)[1:])


def in_use(store: Store, jobs: list[Job]) -> InputError:
    return InputError(
        f"Slurm job {', '.join(job.id for job in jobs)} is still working in {store.root}, on other "
        "runs than these. Wait for it, stop it with `muster cancel`, or choose another --out."
    )
