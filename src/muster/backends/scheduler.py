"""What a cluster whose jobs wait in a queue must tell Muster."""

from __future__ import annotations

import shutil
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from muster.backends.base import Note
from muster.core.cluster import Host
from muster.core.errors import MusterError

if TYPE_CHECKING:
    pass


# A job's state is one of these words, PENDING, COMPLETING while its processes are being ended, or
# any other word. So a state that nobody knows, UNKNOWN too, is never taken for an end.
ENDED = frozenset(
    {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL", "BOOT_FAIL"}
    | {"DEADLINE", "PREEMPTED", "REVOKED"}
)
REQUEUED = "REQUEUED"  # ended for now, and put back in the queue


@dataclass(frozen=True)
class QueuedJob:
    id: str  # a later job has a longer one, or one that sorts later
    state: str
    start: str = ""  # for a pending job, the scheduler's estimate
    nodes: str = ""
    reason: str = ""  # why it waits
    folder: str = ""  # `JobRequest.folder`

    @property
    def live(self) -> bool:
        return self.state not in ENDED

    def __str__(self) -> str:
        text = f"Job {self.id} is {self.state.lower().replace('_', ' ')}"
        if self.state == "PENDING":
            text += f" ({self.reason})" if self.reason not in ("", "None") else ""
            return text + (f"; it is expected to start at {self.start}" if self.start else "")
        return text + (f" on {self.nodes}" if self.nodes and self.live else "")


@dataclass(frozen=True)
class JobRequest:
    """What one job asks for, beside the cluster's own keys."""

    name: str
    folder: str  # the job's own; it is how the job is known in the queue
    nodes: int
    ranks_per_node: int
    survives_nodes: bool = False  # it has spares
    requeue: bool = False  # it may be started again, as when the controller's own node fails
    may_ask: bool = True  # False for the preview of a script that another machine will submit


@dataclass(frozen=True)
class Site:
    """One installation of a scheduler. Many keep the default name, so its server counts too."""

    name: str
    controller: str = ""  # the server's host
    login: str = ""  # a machine from which it was reached

    def is_same(self, other: Site) -> bool:
        controllers = {self.controller, other.controller} - {""}
        return self.name == other.name and len(controllers) <= 1


class NoAnswer(MusterError):
    """The scheduler could not be asked. It says nothing about any job."""

    def __init__(self, message: str, may_pass: bool = True) -> None:
        super().__init__(message)
        self.may_pass = may_pass  # False for a broken installation, which waiting will not mend


class Scheduler(ABC):
    """A batch queue. Each method asks it once at most, and may raise NoAnswer: `app.batch` does
    the waiting and the asking again."""

    title: str  # in messages
    key: str  # the backend's, in messages and in the name of a job's log
    command: str  # submits a script
    server = "its server"
    unlisted = "the queue does not list it"
    interactive = "an interactive job"  # how users get an allocation
    script_name = "job.sh"  # job.*
    advice: Mapping[str, str] = {}  # what to change, by the state that a job ended in
    login: str | None = None  # submit there, over SSH
    python: str | None = None  # the interpreter for the controller
    cluster: str | None = None  # which one, where its commands can reach several
    signal: str | None = None  # what the ranks get before the time limit, as in USR1
    free_text: Mapping[str, str] = {}  # the user's words that go into the script, by their place

    @property
    def warning_signal(self) -> str | None:
        """What the controller must be sent, so that it sends `signal` to the ranks. The two differ
        where the controller would take the warning for the end itself."""
        return self.signal and (self.signal if self.signal.startswith("USR") else "USR1")

    def is_installed(self) -> bool:
        return bool(shutil.which(self.command))

    def log_name(self, job: str) -> str:
        """The file in the job's folder that gets the script's output."""
        return f"{self.key}-{job}.out"

    @abstractmethod
    def render(self, request: JobRequest, lines: Sequence[str]) -> str:
        """A script that ends with the shell `lines`, which start the controller."""

    @abstractmethod
    def submit(
        self, script: Path, variables: Mapping[str, str], after: str | None, sent_to: Note
    ) -> str:
        """The new job's id. It starts once the job `after` has ended. `variables` hold secrets, and
        must reach it in no file and no argument. `sent_to` hears the name of the Site, if the
        scheduler chose one. Raises InputError if the job is refused. After NoAnswer, the job may be
        queued all the same."""

    @abstractmethod
    def poll(self, users: Sequence[int]) -> list[QueuedJob]:
        """All jobs of these users that have not ended, and those that ended lately."""

    @abstractmethod
    def cancel(self, jobs: Sequence[str]) -> None:
        """Ask for their end, by SIGTERM first. A job that has ended already is no error."""

    def interactive_command(self, request: JobRequest) -> list[str] | None:
        """What waits for a job, and runs the words after it on this machine, as part of the job."""
        return None

    # For a job that `poll` does not list. It has ended only if one of these shows that.

    def site(self) -> Site | None:
        """Where the commands go from here. A job that its own site does not list has ended."""
        return None

    def look_up(self, job: str) -> QueuedJob | None:
        """The job, asked for by its id."""
        return None

    def accounted(self, job: str) -> QueuedJob | None:
        """The job, from the records that outlast the queue's."""
        return None

    def hides_jobs(self) -> bool:
        """Whether users may see only their own."""
        return True

    def has_node(self, name: str) -> bool:
        return False

    def state_in_log(self, log: str) -> str | None:
        """The end that the scheduler announced in a job's log."""
        return None

    # For the controller inside a job.

    def ending(self, job: str) -> tuple[str | None, bool]:
        """The state that it is about to end in, if any, and whether it will be started again."""
        return None, False

    def down_nodes(self, hosts: Sequence[Host]) -> list[str]:
        return []
