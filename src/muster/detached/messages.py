"""What passes between a command and the controller that it has sent to another host.

Each message is a line of JSON behind a mark, so that a noisy login script cannot corrupt it.
"""

from __future__ import annotations

import base64
import contextlib
import json
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

from muster.core.codec import from_plain, to_plain
from muster.core.observer import Observer
from muster.core.record import RunRecord

_MARK = b"muster-message "
CANCEL = b"cancel\n"  # after the request; the end of input only means that nobody listens
_BACKLOG = 200


class Sender(Observer):
    """A thread does the writing, so that a stalled connection holds up no experiment."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._waiting: queue.Queue[bytes | None] = queue.Queue()
        self._writer = threading.Thread(target=self._write_all, daemon=True)
        self._writer.start()

    def send(self, event: str, **values: Any) -> None:
        self._waiting.put(b"\n" + _MARK + json.dumps([event, to_plain(values)]).encode() + b"\n")

    def close(self) -> None:
        self._waiting.put(None)
        self._writer.join()

    def data(self, data: bytes) -> None:
        """Unlike the others, this waits for the reader: nothing of a log may be left out."""
        self.send("data", data=base64.b64encode(data).decode())
        self._waiting.join()

    def note(self, message: str) -> None:
        self.send("note", message=message)

    def planned(self, to_run: Sequence[RunRecord], reused: Sequence[RunRecord]) -> None:
        self.send("planned", to_run=to_run, reused=reused)

    def started(self, record: RunRecord) -> None:
        self.send("started", record=record)

    def output(self, record: RunRecord, rank: int, lines: Sequence[str]) -> None:
        if self._waiting.qsize() < _BACKLOG:
            self.send("output", run=record.id, rank=rank, lines=lines)

    def finished(self, record: RunRecord) -> None:
        self.send("finished", record=record)

    def _write_all(self) -> None:
        for line in iter(self._waiting.get, None):
            with contextlib.suppress(OSError):
                self._stream.write(line)
                self._stream.flush()
            self._waiting.task_done()


def read_messages(source: IO[bytes]) -> Iterator[tuple[str, dict[str, Any]]]:
    for line in source:
        if line.startswith(_MARK) and line.endswith(b"\n"):
            event, values = json.loads(line[len(_MARK) :])
            yield event, values


class Receiver:
    """Tells an observer what a Sender was told."""

    def __init__(self, observer: Observer, write: Callable[[bytes], None]) -> None:
        self._observer = observer
        self._write = write
        self._records: dict[str, RunRecord] = {}

    def hear(self, event: str, values: dict[str, Any]) -> None:
        observer = self._observer
        if event == "data":
            self._write(base64.b64decode(values["data"]))
        elif event == "note":
            observer.note(values["message"])
        elif event == "planned":
            to_run, reused = (from_plain(list[RunRecord], values[k]) for k in ("to_run", "reused"))
            # A step on the login node prints before its run has started.
            self._records.update((record.id, record) for record in to_run)
            observer.planned(to_run, reused)
        elif event == "started":
            record = from_plain(RunRecord, values["record"])
            self._records[record.id] = record
            observer.started(record)
        elif event == "output":
            observer.output(self._records[values["run"]], values["rank"], values["lines"])
        elif event == "finished":
            observer.finished(from_plain(RunRecord, values["record"]))
