"""Whether a job that the queue does not list has ended, or only cannot be seen from here."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from muster.backends.scheduler import NoAnswer, Site
from muster.core import debug
from muster.store import lock

if TYPE_CHECKING:
    from muster.app.batch.job_folder import JobFolder

GIVE_UP = "If the job is gone for good, `muster cancel --force` frees the folder."


def out_of_sight(folder: JobFolder, listed: bool) -> str | None:
    """For an open folder with no live job in the queue: where its job may still be, as a sentence.
    None only if it has ended. `listed` says that the queue shows its last job as ended."""
    there, job = folder.site(), next(reversed(folder.jobs()), None)
    if listed or not (job or there):
        return None
    scheduler = folder.scheduler
    name = f"{scheduler.title} job {job}" if job else f"A {scheduler.title} job"
    site = folder.site_name(there) if there else "a cluster that was not recorded"
    sent = f"{name} went to {site}"
    if who := lock.holder(folder.store, beating=True):
        return f"{sent}, and is running ({who}), but {scheduler.unlisted} here."
    if job and folder.state_in_log(job) in ("TIMEOUT", "CANCELLED"):
        return None  # after the scheduler's other notices, a job may be started again
    try:
        here = scheduler.site() if scheduler.is_installed() else None
    except NoAnswer as error:
        here = None
        if error.may_pass:
            return f"{sent}, and {scheduler.title} does not answer: {error}"
    if not (there and here):
        if job and _ended_here(folder, job, nameless=not (there or here)):
            return None
        return f"{sent}, and nothing here shows that it has ended."
    if not here.is_same(there):
        return f"{sent}, and this is {folder.site_name(here)}."
    return _hidden(folder, job, here) if job else None


def _hidden(folder: JobFolder, job: str, here: Site) -> str | None:
    """On the job's own cluster."""
    scheduler, site = folder.scheduler, folder.site_name(here)
    name = f"{scheduler.title} job {job}"
    try:
        found = scheduler.look_up(job)
    except NoAnswer as error:
        if error.may_pass:
            return f"{scheduler.title} does not answer about job {job}: {error}"
        found = None
    # Ids are used again once a scheduler has lost its state, so the folder must agree too.
    if found and found.live and folder.is_at(found.folder):
        return f"{name} is {found.state.lower()} on {site}, but {scheduler.unlisted}."
    if not found and scheduler.hides_jobs() and os.getuid() not in (0, folder.owner()):
        return f"{name} is another user's, and {site} hides other users' jobs."
    return None


def _ended_here(folder: JobFolder, job: str, nameless: bool) -> bool:
    """With no cluster to go by: accounting has this very job, or it died on one of these nodes.
    `nameless` says that the cluster here gives no name either, as the job's own gave none."""
    found = folder.accounted(job)
    if found and (folder.is_at(found.folder) or (nameless and not found.folder)):
        return not found.live
    node = lock.last_holder(folder.store).partition(" on ")[2].partition(".")[0]
    with debug.suppress(NoAnswer):
        return bool(node) and os.getuid() in (0, folder.owner()) and folder.scheduler.has_node(node)
    return False
