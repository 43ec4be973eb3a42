"""Whether a job that squeue does not list has ended, or only cannot be seen from here."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from muster.backends.slurm import client, endings
from muster.backends.slurm.client import NoAnswer, Site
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
    name = f"Slurm job {job}" if job else "A Slurm job"
    where = f"went to {there}" if there else "went to a cluster that was not recorded"
    if who := lock.holder(folder.store, beating=True):
        return f"{name} {where}, and is running ({who}), but squeue does not list it here."
    if job and endings.state_in_log(folder.log(job) or "") in ("TIMEOUT", "CANCELLED"):
        return None  # after Slurm's other notices, a job may be started again
    try:
        here = client.site()
    except NoAnswer as error:
        here = None
        if error.may_pass:
            return f"{name} {where}, and Slurm does not answer: {error}"
    if not (there and here):
        if job and _ended_here(folder, job, nameless=not (there or here)):
            return None
        return f"{name} {where}, and nothing here shows that it has ended."
    if not here.is_same(there):
        return f"{name} {where}, and this is {here}."
    return _hidden(folder, job, here) if job else None


def _hidden(folder: JobFolder, job: str, here: Site) -> str | None:
    """On the job's own cluster."""
    try:
        details = client.details(job)
    except NoAnswer as error:
        if error.may_pass:
            return f"Slurm does not answer about job {job}: {error}"
        details = {}
    state = details.get("JobState")
    # Ids are used again once Slurm has lost its state, so the folder must agree too.
    if state and state not in client.ENDED and folder.is_at(details.get("WorkDir", "")):
        return f"Slurm job {job} is {state.lower()} on {here}, but squeue does not list it."
    if not state and client.hides_jobs() and os.getuid() not in (0, folder.owner()):
        return f"Slurm job {job} is another user's, and {here} hides other users' jobs."
    return None


def _ended_here(folder: JobFolder, job: str, nameless: bool) -> bool:
    """With no cluster to go by: accounting has this very job, or it died on one of these nodes.
    `nameless` says that the cluster here gives no name either, as the job's own gave none."""
    state, workdir = client.accounted([job]).get(job, ("", ""))
    if folder.is_at(workdir) or (nameless and state and not workdir):
        return state in client.ENDED
    node = lock.last_holder(folder.store).partition(" on ")[2].partition(".")[0]
    return bool(node) and os.getuid() in (0, folder.owner()) and client.has_node(node)
