"""Asking the scheduler sparingly, and patiently."""

from __future__ import annotations

import functools
import itertools
import os
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from muster.app import control
from muster.app.batch.job_folder import JobFolder, poll, title_of, users_of
from muster.backends.base import NoAnswer, QueuedJob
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
            return self._once(folders, lambda: poll(folders, users_of(folders)))
        except NoAnswer:
            return None

    def now(self, folders: Sequence[JobFolder]) -> list[QueuedJob]:
        return self._insist(folders, lambda: poll(folders, [os.getuid()]))

    def submit(self, folder: JobFolder, send: Callable[[], str]) -> str:
        """A request whose answer was lost may have been carried out, and must not be sent twice."""
        while True:
            try:
                return self._once([folder], send)
            except NoAnswer as error:
                if not error.may_pass:
                    raise
                self._back_off()
            queue = self.now([folder])
            if jobs := [job for job in folder.own(queue) if job.id not in folder.jobs()]:
                folder.note_job(jobs[-1].id)
                return jobs[-1].id

    def cancel(self, folders: Sequence[JobFolder]) -> None:
        """Cancel their jobs, wait until those have gone, and close the folders."""
        for folder in folders:
            folder.cancelled.touch()
        told: set[tuple[str, str]] = set()
        pause = 0.5
        while live := self._live(folders):
            for key, group in itertools.groupby(sorted(live.keys() - told), lambda pair: pair[0]):
                jobs = [job for _, job in group]
                folder = live[key, jobs[0]]
                self._insist([folder], functools.partial(folder.scheduler.cancel, jobs))
            told |= live.keys()
            self._sleep(pause)
            pause = min(5, pause * 2)
        _give_up(folders)

    def wait_for_ranks(self, folders: Sequence[JobFolder], queue: list[QueuedJob]) -> None:
        """Wait for the jobs that are being ended, since their ranks may still be saving."""
        pause = first = 0.5
        while ending := [job.id for job in self._of(folders, queue) if job.state == "COMPLETING"]:
            if pause == 2 * first:
                self._observer.note(f"Waiting for the ranks of job {', '.join(ending)} to end.")
            self._sleep(pause)
            pause, queue = min(5, pause * 2), self.now(folders)

    def _live(self, folders: Sequence[JobFolder]) -> dict[tuple[str, str], JobFolder]:
        """The folder of each live job, by its scheduler and its id."""
        queue = self.now(folders)
        return {(f.scheduler.key, job.id): f for f in folders for job in f.own(queue) if job.live}

    def _of(self, folders: Sequence[JobFolder], queue: list[QueuedJob]) -> list[QueuedJob]:
        return [job for folder in folders for job in folder.own(queue)]

    def _insist(self, folders: Sequence[JobFolder], question: Callable[[], T]) -> T:
        while True:
            try:
                return self._once(folders, question)
            except NoAnswer as error:
                if not error.may_pass:
                    raise
                self._back_off()

    def _back_off(self) -> None:
        self._sleep(self._pause)
        self._pause = min(LONGEST, self._pause * 1.4)

    def _once(self, folders: Sequence[JobFolder], question: Callable[[], T]) -> T:
        try:
            answer = question()
        except NoAnswer as error:
            if not self._silent:
                again = ", and is asked again" if error.may_pass else ""
                self._observer.note(f"{title_of(folders)} does not answer{again}: {error}")
            self._silent = True
            raise
        finally:
            self._asked = time.monotonic()
        if self._silent:
            self._observer.note(f"{title_of(folders)} answers again.")
        self._silent = False
        return answer


def _give_up(folders: Sequence[JobFolder]) -> None:
    """Close the folders without the scheduler. A job of theirs that is running is asked to stop,
    and one that starts later finds nothing to do."""
    for folder in folders:
        folder.cancelled.touch()
    for folder in folders:
        if lock.holder(folder.store, beating=True):
            control.cancel(folder.store)
        if folder.open.exists():
            folder.close("cancelled", None)
