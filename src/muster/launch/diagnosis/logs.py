"""Diagnosis from text alone, for logs that Muster did not write, such as a slurm-123.out."""

from __future__ import annotations

import re
import signal
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass

from muster.core.kernel_log import gpu_events
from muster.core.record import Failure
from muster.core.text import printable
from muster.launch.diagnosis.signatures import TRACEBACK, Signature, recognise
from muster.launch.diagnosis.speakers import Speaker, Speakers
from muster.results.live import progress

_WORTH_A_LOOK = re.compile(
    r"rror|ERROR|WARN|\*\*\*|[Ff]ail|[Kk]ill|ault|emory|[Tt]ime ?out|Timed|space|quota|found"
    r"|Connection|Watchdog|NVRM|Xid|Unable|Duplicate|divisible|bad |signal|unexpected|No module"
)
_RAISED = re.compile(r"(?:\w+\.)*[A-Za-z_]\w*(?:: .*)?")
# The launcher's own report of a child's death, or of being told to stop.
_LAUNCHERS = re.compile(r"ChildFailedError|SignalException: .* 15|CalledProcessError|^Keyboard")
_WARNING = re.compile(r"(?i:\bwarning\b)|\[W\d* ")
_DEATHS = (
    re.compile(r"srun: error: (?P<host>\S+): tasks? (?P<task>\d+)\S*: (?P<word>.*)"),
    re.compile(
        r"rank (?P<rank>\d+) with PID \d+ on node (?P<host>\S+) exited on signal (?P<n>\d+)"
    ),
    re.compile(r"exitcode\s*: -(?P<n>\d+)"),
    re.compile(r"exits with return code = -(?P<n>\d+)"),
    re.compile(r"Fatal Python error: (?P<word>.*)"),
    re.compile(r"line \d+: +\d+ (?P<word>Killed|Segmentation fault|Bus error)"),
)
_SIGNALS = {"Killed": 9, "Segmentation fault": 11, "Bus error": 7, "Illegal instruction": 4}
_CANCELLED = re.compile(r"\*\*\* JOB \S+ ON \S+ CANCELLED AT \S+ \*\*\*")
_BATCH_SYSTEM = ("time-limit", "pre-emption", "node-failure", "oom-killer")
_NODE = re.compile(r"Node failure on (\S+)|srun: error: (\S+): tasks? \d+\S*: Out Of Memory")
_SURVIVED = 3  # steps logged after an error, which show that it was not the end
# What counts for most comes first. Among equals, the earlier line does.
BATCH, HARDWARE, KILLED, RAISED, SAID, CRASHED, CANCELLED, ECHO = range(8)


@dataclass
class _Clue:
    weight: int
    cause: str
    what: str
    advice: str
    speaker: Speaker
    lines: tuple[str, ...]
    steps_before: int = 0


def diagnose_logs(logs: Iterable[tuple[str, Iterable[str]]]) -> Failure:
    """`logs` are the names and lines of the files of one job."""
    speakers, clues = Speakers(), []
    for name, lines in logs:
        clues += [(clue, name) for clue in _Reader(speakers, name).read(lines)]
    if not clues:
        advice = "If the job hung, run it under Muster with `hang_timeout` to get its stacks."
        return Failure("unknown", "the logs show no sign of a failure.", advice)
    clue, name = min(clues, key=lambda pair: pair[0].weight)
    lines = tuple(printable(line)[:400] for line in clue.lines)
    who = clue.speaker
    if clue.weight == BATCH and clue.cause == "out-of-memory" and who.rank is None:
        who = next((c.speaker for c, _ in clues if c.weight == KILLED), who)
        who = next((c.speaker for c, _ in clues if c.cause == clue.cause and c.speaker.host), who)
    if clue.weight in (RAISED, SAID) and speakers.identify(who) == (None, None):
        who = speakers.root_cause or who
    if clue.weight == ECHO:
        witnesses = {c.speaker.rank for c, _ in clues if c.weight == ECHO}
        silent = speakers.all_ranks() - witnesses
        if len(silent) != 1 or None in witnesses:
            message = "every error here is an echo of a failure that these logs do not show."
            cause = "hang" if clue.cause == "hang" else "unknown"
            return Failure(cause, message, clue.advice, lines=lines, log=name)
        who, clue.what = Speaker(rank=silent.pop()), "it alone did not complain of a missing peer"
        clue.cause = "hang" if clue.cause == "hang" else "unknown"
    host, rank = speakers.identify(who)
    subject = " ".join(filter(None, [host, None if rank is None else f"rank {rank}"]))
    message = f"{subject} failed first: {clue.what}." if subject else f"{clue.what}."
    return Failure(clue.cause, printable(message), clue.advice, host, rank, lines, name)


class _Reader:
    def __init__(self, speakers: Speakers, name: str) -> None:
        self._speakers = speakers
        self._name = name
        self._clues: list[_Clue] = []
        self._steps = 0
        self._recent: dict[Speaker, deque[str]] = defaultdict(lambda: deque(maxlen=12))
        self._raising: set[Speaker] = set()

    def read(self, lines: Iterable[str]) -> list[_Clue]:
        for line in lines:
            speaker, text = self._speakers.split(line[:4000], self._name)
            if not text.strip():
                continue
            self._recent[speaker].append(text)
            if TRACEBACK in text:
                self._raising.add(speaker)
            elif speaker in self._raising and _RAISED.fullmatch(text):
                self._raising.remove(speaker)
                self._raised(speaker, text)
            elif text.startswith(("During handling of", "The above exception")):
                self._forget_last(speaker)
            elif _WORTH_A_LOOK.search(text) and not text.startswith("    "):
                self._said(speaker, text)
            elif "exitcode" in text:
                self._died(speaker, text)
            elif self._clues and speaker not in self._raising and progress(text):
                self._steps += 1
        return [clue for clue in self._clues if self._steps - clue.steps_before < _SURVIVED]

    def _raised(self, speaker: Speaker, text: str) -> None:
        if _LAUNCHERS.search(text):
            return
        known = recognise(text)
        what = text[:200].rstrip(".")
        if known:
            self._note(ECHO if known.echo else RAISED, known.cause, what, known.advice, speaker)
        else:
            self._note(RAISED, "exception", what, "Fix the error, and run it again.", speaker)

    def _forget_last(self, speaker: Speaker) -> None:
        """Of chained exceptions the last one counts, unless only the first is a known one."""
        last = next((clue for clue in reversed(self._clues) if clue.speaker == speaker), None)
        if last and last.cause == "exception":
            self._clues.remove(last)

    def _said(self, speaker: Speaker, text: str) -> None:
        events = [event for event in gpu_events(text) if event.serious]
        known = recognise(text)
        if events:
            self._note(HARDWARE, "gpu-fault", str(events[0]), events[0].fix, speaker, text)
        elif known and (known.echo or not _WARNING.search(text)):
            self._known(known, speaker, text)
        elif _CANCELLED.search(text):
            advice = "`sacct -j JOB -o state%30` says who cancelled it."
            self._note(CANCELLED, "killed", "the job was cancelled", advice, Speaker(), said=text)
        else:
            self._died(speaker, text)

    def _known(self, known: Signature, speaker: Speaker, text: str) -> None:
        weight = ECHO if known.echo else SAID
        if known.name in _BATCH_SYSTEM:
            # The host in "JOB 7 ON n1" is only where the batch script ran.
            node, weight = _NODE.search(text), BATCH
            speaker = Speaker(host=node[1] or node[2]) if node else Speaker()
            if task := re.search(r"tasks? (\d+)", text):
                speaker = Speaker(speaker.host, task=int(task[1]))
        what = text.strip()[:200].rstrip(".")
        self._note(weight, known.cause, what, known.advice, speaker, said=text)

    def _died(self, speaker: Speaker, text: str) -> None:
        match = next(filter(None, (pattern.search(text) for pattern in _DEATHS)), None)
        if not match:
            return
        found = match.groupdict()
        number = int(found.get("n") or _SIGNALS.get(found.get("word", "").split(" (")[0], 0))
        if number not in _SIGNALS.values():
            return  # SIGTERM and SIGABRT follow some other failure
        if found.get("host"):
            task, rank = (int(found[k]) if found.get(k) else None for k in ("task", "rank"))
            speaker = Speaker(found["host"], rank, task)
        elif text.lstrip().startswith("exitcode"):
            speaker = self._speakers.reported
            # torchrun's summary names the rank, which its line at the time did not.
            self._clues = [
                c for c in self._clues if c.cause != "killed" or c.speaker.rank is not None
            ]
        what = f"it was killed by {signal.Signals(number).name}"
        advice = "It crashed in native code. PYTHONFAULTHANDLER=1 shows where."
        if number == signal.SIGKILL:
            advice = "That is often the out-of-memory killer: look in dmesg on that host."
        # A launcher also sends SIGKILL, to ranks that outlast an earlier error.
        first = not any(clue.weight in (RAISED, SAID) for clue in self._clues)
        self._note(KILLED if first else CRASHED, "killed", what, advice, speaker, said=text)

    def _note(
        self,
        weight: int,
        cause: str,
        what: str,
        advice: str,
        speaker: Speaker,
        said: str | None = None,
    ) -> None:
        lines = (said,) if said else tuple(self._recent[speaker])
        if len(self._clues) < 20_000:
            self._clues.append(_Clue(weight, cause, what, advice, speaker, lines, self._steps))
