"""Programs that run for long: those that the controller talks to, through `fleet.program`, and
those that a relayed stream comes from or goes into."""

import contextlib
import os
import signal
import tempfile
import time
from typing import Dict, Iterator, List, Optional, Sequence, Tuple

from muster.agent.runtime import events, native, outbox
from muster.agent.runtime.commands import ERRORS, Process
from muster.agent.transfer.relay.packets import EVERYONE, PIECE, Sink, Source

_running: Dict[str, Tuple[Process, contextlib.ExitStack]] = {}


def start(
    key: str,
    argv: List[str],
    env: Dict[str, str],
    folders: Sequence[str],
    merge: bool,
    package: bytes,
) -> None:
    """Its output comes as events. It finds a `package` in the file $MUSTER_PACKAGE."""

    def send(stream: int, data: bytes) -> None:
        while outbox.backed_up():
            time.sleep(0.005)
        outbox.event(events.ProgramOutput(key, stream, data))

    with contextlib.ExitStack() as stack:
        if package:
            # A file with no name needs no folder on the node, and cannot be left behind.
            file = stack.enter_context(tempfile.TemporaryFile())
            file.write(package)
            file.flush()
            env = dict(env, MUSTER_PACKAGE=f"/proc/{os.getpid()}/fd/{file.fileno()}")
        _running[key] = Process(argv, env, folders, send, merge=merge), stack.pop_all()


def wait(key: str) -> int:
    """Its exit status, after the last of its output."""
    process, files = _running[key]
    with files:
        process.over.wait()
    del _running[key]
    process.write(b"", last=True)
    assert process.child.status is not None
    return process.child.status


def write(key: str, data: bytes, last: bool) -> None:
    with contextlib.suppress(KeyError):  # it has ended
        _running[key][0].write(data, last)


def kill(key: str) -> None:
    with contextlib.suppress(KeyError):
        process = _running[key][0]
        process.kill()
        process.child.ended.wait(5)


class Output(Source):
    def __init__(self, argv: List[str], what: str) -> None:
        self._process, self._what = Process(argv, {}, ["/"], streams=[ERRORS]), what
        self._process.write(b"", last=True)

    def pieces(self) -> Iterator[Tuple[int, bytes]]:
        stream = self._process.child.popen.stdout
        assert stream
        with stream:
            for piece in iter(lambda: stream.read(PIECE), b""):
                yield EVERYONE, piece
        _check(self._process, self._what)

    def close(self) -> None:
        self._process.kill(signal.SIGTERM)


class Input(Sink):
    """The program starts with the first piece, and is ended if the stream breaks off."""

    def __init__(self, argv: List[str], what: str) -> None:
        super().__init__()
        self._argv, self._what = argv, what
        self._process: Optional[Process] = None

    def write(self, piece: bytes) -> None:
        self._process = self._process or Process(self._argv, {}, ["/"], merge=True)
        if not self._process.write(piece):
            _check(self._process, self._what)  # if it is content, the rest was only padding

    def finish(self) -> None:
        if self._process:
            self._process.write(b"", last=True)
            _check(self._process, self._what)

    def close(self) -> None:
        if self._process:
            self._process.kill(signal.SIGTERM)
            self._process.write(b"", last=True)


def _check(process: Process, what: str) -> None:
    """Wait for its end. Raises OSError, with its last words, if it has failed."""
    process.over.wait()
    if process.child.status:
        lines = [line.strip() for line in native.fsdecode(b"".join(process.said)).splitlines()]
        words = " / ".join([line for line in lines if line][-2:]).rstrip(".")
        raise OSError(f"{what} failed: " + (words or f"exit status {process.child.status}"))
