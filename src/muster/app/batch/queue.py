"""Asking the scheduler sparingly, and patiently."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from muster.app import control
from muster.app.batch.job_folder import JobFolder, by_queue, poll, title_of, users_of
from muster.backends.scheduler import NoAnswer, QueuedJob
from muster.core.observer import Observer
from muster.store import lock

T = TypeVar("T")

SHORTEST, LONGEST = 3.0, 60.0  # between two questions


class Queue:
    """One question covers all of the user's jobs. While nothing changes, the pauses grow."""

    def __init__(self, observer: Observer, sleep: Callable[[float], None] = time.sleep) -> None:
        self._observer = observer
        self._sleep = sleep
        self._pause = SHORTEST
        self._asked = time.monotonic()
        self._silent = False

    def soon(self) -> None:
        """Something has changed, so more may."""
        self._pause = SHORTEST

    def if_due(self, folders: Sequence[JobFolder]) -> list[QueuedJob] | None:
        """None if it is too early to ask, or if there was no answer. A colleague's jobs count."""
        if time.monotonic() < self._asked + self._pause:
            return None
        self._pause = min(LONGEST, self._pause * 1.4)
        try:
            return self._once(title_of(folders), lambda: poll(folders, users_of(folders)))
        except NoAnswer:
            return None

    def now(self, folders: Sequence[JobFolder]) -> list[QueuedJob]:
        return self.insist(title_of(folders), lambda: poll(folders, [os.getuid()]))

    def submit(self, folder: JobFolder, secrets: Mapping[str, str]) -> str:
        """A request whose answer was lost may have been carried out, and must not be sent twice."""

        def arrived() -> str | None:
            new = [job.id for job in folder.own(self.now([folder])) if job.id not in folder.jobs()]
            return new[-1] if new else None

        job = self.insist(folder.scheduler.title, lambda: folder.submit(secrets), arrived)
        folder.note_job(job)
        return job

    def cancel(self, folders: Sequence[JobFolder]) -> None:
        """Cancel their jobs, wait until those have gone, and close the folders."""
        for folder in folders:
            folder.cancelled.touch()
        for group in by_queue(folders):
            self._cancel_jobs(group)
        # A job that the queue does not show is asked to stop, or finds nothing to do if it starts.
        for folder in folders:
            if lock.holder(folder.store, beating=True):
                control.cancel(folder.store)
            if folder.open.exists():
                folder.close("cancelled", None)

    def wait_for_ranks(self, folders: Sequence[JobFolder], queue: list[QueuedJob]) -> None:
        """Wait for the jobs that are being ended, since their ranks may still be saving."""
        pause = first = 0.5
        while ending := [j.id for f in folders for j in f.own(queue) if j.state == "COMPLETING"]:
            if pause == 2 * first:
                self._observer.note(f"Waiting for the ranks of job {', '.join(ending)} to end.")
            self._sleep(pause)
            pause, queue = min(5, pause * 2), self.now(folders)

    def _cancel_jobs(self, folders: Sequence[JobFolder]) -> None:
        """The folders have one queue."""
        told: set[str] = set()
        pause = 0.5
        while True:
            queue = self.now(folders)
            if not (live := {job.id for one in folders for job in one.own(queue) if job.live}):
                return
            if new := sorted(live - told):
                self.insist(title_of(folders), functools.partial(folders[0].scheduler.cancel, new))
            told |= live
            self._sleep(pause)
            pause = min(5, pause * 2)

    def insist(
        self,
        title: str,
        question: Callable[[], T],
        meanwhile: Callable[[], T | None] = lambda: None,
    ) -> T:
        """`meanwhile` may find the answer in another way, before the question is asked again."""
        while True:
            try:
                return self._once(title, question)
            except NoAnswer as error:
                if not error.may_pass:
                    raise
            self._sleep(self._pause)
            self._pause = min(LONGEST, self._pause * 1.4)
            if (answer := meanwhile()) is not None:
                return answer

    def _once(self, title: str, question: Callable[[], T]) -> T:
        try:
            answer = question()
        except NoAnswer as error:
            if not self._silent:
                again = ", and is asked again" if error.may_pass else ""
                self._observer.note(f"{title} does not answer{again}: {error}")
            self._silent = True
            raise
        finally:
            self._asked = time.monotonic()
        if self._silent:
            self._observer.note(f"{title} answers again.")
        self._silent = False
        return answer
