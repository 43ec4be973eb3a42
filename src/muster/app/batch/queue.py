"""Asking slurmctld sparingly, and patiently."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from muster.app import control
from muster.app.batch.job_folder import JobFolder, users_of
from muster.backends.slurm import client
from muster.backends.slurm.client import Job, NoAnswer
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

    def if_due(self, watched: Sequence[JobFolder] = ()) -> list[Job] | None:
        """None if it is too early to ask, or if there was no answer. For `watched` folders, a
        colleague's jobs count too."""
        if time.monotonic() < self._asked + self._pause:
            return None
        self._pause = min(LONGEST, self._pause * 1.4)
        try:
            return self._once(lambda: client.queue(users_of(watched)))
        except NoAnswer:
            return None

    def now(self) -> list[Job]:
        return self._insist(client.queue)

    def submit(self, folder: JobFolder, send: Callable[[], str]) -> str:
        """A request whose answer was lost may have been carried out, and must not be sent twice."""
        while True:
            try:
                return self._once(send)
            except NoAnswer as error:
                if not error.may_pass:
                    raise
                self._back_off()
            if jobs := [job for job in folder.own(self.now()) if job.id not in folder.jobs()]:
                folder.note_job(jobs[-1].id)
                return jobs[-1].id

    def cancel(self, folders: Sequence[JobFolder]) -> None:
        """Cancel their jobs, wait until those have gone, and close the folders."""
        for folder in folders:
            folder.cancelled.touch()
        told: set[str] = set()
        pause = 0.5
        while live := {j.id for j in self._of(folders, self.now()) if j.live}:
            if live - told:
                self._insist(functools.partial(client.cancel, sorted(live - told)))
                told |= live
            self._sleep(pause)
            pause = min(5, pause * 2)
        give_up(folders)

    def wait_for_ranks(self, folders: Sequence[JobFolder], queue: list[Job]) -> None:
        """Wait for the jobs that Slurm is ending, since their ranks may still be saving."""
        pause = first = 0.5
        while ending := [job.id for job in self._of(folders, queue) if job.state == "COMPLETING"]:
            if pause == 2 * first:
                self._observer.note(f"Waiting for the ranks of job {', '.join(ending)} to end.")
            self._sleep(pause)
            pause, queue = min(5, pause * 2), self.now()

    def _of(self, folders: Sequence[JobFolder], queue: list[Job]) -> list[Job]:
        return [job for folder in folders for job in folder.own(queue)]

    def _insist(self, question: Callable[[], T]) -> T:
        while True:
            try:
                return self._once(question)
            except NoAnswer as error:
                if not error.may_pass:
                    raise
                self._back_off()

    def _back_off(self) -> None:
        self._sleep(self._pause)
        self._pause = min(LONGEST, self._pause * 1.4)

    def _once(self, question: Callable[[], T]) -> T:
        try:
            answer = question()
        except NoAnswer as error:
            if not self._silent:
                again = ", and is asked again" if error.may_pass else ""
                self._observer.note(f"Slurm does not answer{again}: {error}")
            self._silent = True
            raise
        finally:
            self._asked = time.monotonic()
        if self._silent:
            self._observer.note("Slurm answers again.")
        self._silent = False
        return answer


def give_up(folders: Sequence[JobFolder]) -> None:
    """Close the folders without Slurm's help. A job of theirs that is running is asked to stop, and
    one that starts later finds nothing to do."""
    for folder in folders:
        folder.cancelled.touch()
    for folder in folders:
        if lock.holder(folder.store, beating=True):
            control.cancel(folder.store)
        if folder.open.exists():
            folder.close("cancelled", None)
