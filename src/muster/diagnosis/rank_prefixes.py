"""Which host and rank wrote a line of a log that many share."""

from __future__ import annotations

import re
from dataclasses import dataclass

from muster.core.text import strip_escapes

# A log collector's time stamp, and kubectl's prefix.
_STAMP = re.compile(
    r"(?:\[pod/\S{1,300}\] )?(?:\[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[\d.,:+Z-]{0,20}\]? )?"
)
_TASK = re.compile(r" *(\d{1,6}): ?")  # srun --label
_HOST = re.compile(r"([a-z][\w.-]{0,60}\d[\w.-]{0,60}|\d+\.\d+\.\d+\.\d+): ?(?![\d:])")  # pdsh
_MPI = re.compile(r"\[(?:[^\[\]\s]{1,80},)?(\d{1,6})\](?:<std(?:out|err)>:| (?!\d))")
_LOCAL = re.compile(r"\[(?:default|rank(?=\d+\]:\[rank))(\d{1,6})\]:")  # torchrun --tee
# A progress bar leaves its line open for the first line of a traceback.
_RANK = re.compile(r"(?:[^%]{0,200}%\|.{0,300}?\])??\[rank(\d{1,6})\]: ?")
_NCCL = re.compile(r"([\w.-]+):\d+:\d+ \[\d+\] NCCL (?:INFO .*\brank (\d+) nranks (\d+))?")
_MENTION = re.compile(r"\[(?:PG .{0,60})?Rank (\d+)\]")
_SUMMARY = re.compile(r"\s+(host|rank)\s+: (\S+)")
_WORLD = re.compile(r"\bworld[_ ]size[=:] ?(\d{1,6})\b")
_FILE = re.compile(r"rank[-_.]?(\d+)\D*$")


@dataclass(frozen=True)
class Speaker:
    host: str | None = None
    rank: int | None = None
    task: int | None = None  # srun's; a rank, unless the task is a launcher
    local: int | None = None


class Speakers:
    """Learns from the lines as it goes, so ask `identify` only when all have been read."""

    def __init__(self) -> None:
        self.reported = Speaker()  # whom torchrun's summary is speaking of
        self.reporting_root_cause = False
        self._root_causes: list[Speaker] = []
        self._in_root_cause = False
        self._hosts: dict[int, str] = {}  # by rank
        self._task_hosts: dict[int, str] = {}
        self._world = 0
        self._tasks_are_ranks = True

    def split(self, line: str, file: str) -> tuple[Speaker, str]:
        """The speaker, and the line without its prefixes."""
        text, found = strip_escapes(line).rstrip(), []
        text = _STAMP.sub("", text, count=1)
        for pattern in (_TASK, _HOST, _MPI, _LOCAL, _RANK):
            match = pattern.match(text)
            found.append(match[1] if match else None)
            text = text[match.end() :] if match else text
            if match and pattern is _MPI and match[0].endswith(":"):  # Open MPI 5 adds a space
                text = text.removeprefix(" ")
        task, host, mpi, local, rank = found
        if rank is None and "Rank " in text and (mention := _MENTION.search(text)):
            rank = mention[1]
        rank = rank or mpi or (named[1] if (named := _FILE.search(file)) else None)
        if "NCCL " in text and (nccl := _NCCL.search(text)):
            host = nccl[1]
            if nccl[2] and int(nccl[3]) >= self._world:
                self._world, self._hosts[int(nccl[2])] = int(nccl[3]), host
        speaker = Speaker(host, *(None if n is None else int(n) for n in (rank, task, local)))
        self._learn(speaker, text)
        return speaker, text

    def identify(self, speaker: Speaker) -> tuple[str | None, int | None]:
        rank = speaker.rank
        if rank is None and self._tasks_are_ranks:
            rank = speaker.task
        task = rank if speaker.task is None and self._tasks_are_ranks else speaker.task
        known = self._hosts.get(-1 if rank is None else rank)
        return speaker.host or known or self._task_hosts.get(-1 if task is None else task), rank

    @property
    def root_cause(self) -> Speaker | None:
        """The rank that torchrun saw fail first. Each node's has its own, so only if one spoke."""
        return self._root_causes[0] if len(self._root_causes) == 1 else None

    def all_ranks(self) -> set[int | None]:
        """Empty unless the logs say how many there were."""
        return set(range(self._world))

    def _learn(self, speaker: Speaker, text: str) -> None:
        if speaker.host and speaker.rank is not None:
            self._hosts.setdefault(speaker.rank, speaker.host)
        differs = None not in (speaker.rank, speaker.task) and speaker.rank != speaker.task
        if differs or "elastic" in text or "launch.py" in text:
            self._tasks_are_ranks = False
        if summary := _SUMMARY.match(text):
            if summary[1] == "host":
                self.reported = Speaker(summary[2])
            elif summary[2].isdigit() and self.reported.host:
                self.reported = Speaker(self.reported.host, int(summary[2]))
                self._hosts[int(summary[2])] = self.reported.host or ""
                if self._in_root_cause:
                    self._root_causes.append(self.reported)
                self.reporting_root_cause, self._in_root_cause = self._in_root_cause, False
        elif text.startswith("Root Cause"):
            self._in_root_cause = True
        elif ended := re.match(r"srun: error: (\S+): tasks? ([\d,-]{1,200}):", text):
            for first, last in re.findall(r"(\d{1,6})(?:-(\d{1,6}))?", ended[2]):
                span = range(int(first), int(last or first) + 1)[:4096]
                self._task_hosts.update(dict.fromkeys(span, ended[1]))
        elif "size" in text and (world := _WORLD.search(text)):
            self._world = max(self._world, int(world[1]))
