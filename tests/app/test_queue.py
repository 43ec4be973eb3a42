"""Submitting while the scheduler's answers get lost."""

import pytest

import muster
from muster.app.batch.job_folder import job_folders
from muster.app.batch.queue import Queue
from muster.backends.scheduler import NoAnswer, QueuedJob
from muster.core.observer import Observer
from muster.store.files import Store


@pytest.mark.parametrize("arrived", [True, False])
def test_a_job_is_queued_once_whether_the_request_or_its_answer_was_lost(
    project, monkeypatch, arrived
):
    monkeypatch.setattr("muster.backends.scheduler.Scheduler.is_installed", lambda self: True)
    file = project.experiment(run="true", cluster={"slurm": {}})
    muster.dry_run(file, out=project.out).scripts()
    (folder,) = job_folders(Store(project.out))
    queued, lost = [], [NoAnswer("timed out")]

    def submit(*_):
        if arrived or not lost:
            queued.append(QueuedJob(str(len(queued) + 1), "PENDING", folder=str(folder.path)))
        if lost:
            raise lost.pop()
        return queued[-1].id

    monkeypatch.setattr(folder.scheduler, "site", lambda: None)
    monkeypatch.setattr(folder.scheduler, "submit", submit)
    monkeypatch.setattr(folder.scheduler, "poll", lambda users: queued)
    assert Queue(Observer(), lambda seconds: None).submit(folder, {}) == "1"
    assert folder.jobs() == [job.id for job in queued] == ["1"]
