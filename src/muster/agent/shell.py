"""A shell whose input the controller writes, and whose output is sent as it comes."""

import contextlib
import os
import select
import subprocess
import time
from typing import IO, Dict, Optional

from . import children, events, native, outbox

_inputs: Dict[str, IO[bytes]] = {}


def start(name: str, cwd: str, data: bytes) -> Optional[int]:
    """Returns the shell's exit status, after an empty event for the end of its output."""
    folder = next(at for at in map(native.path, (cwd, "~", "/")) if os.access(at, os.X_OK))
    pipe = subprocess.PIPE
    variables = native.login_environment()
    child = children.Child(["/bin/sh"], variables, cwd=folder, stdin=pipe, stdout=pipe, stderr=pipe)
    process = child.popen
    assert process.stdin and process.stdout and process.stderr
    _inputs[name] = process.stdin
    write(name, data)
    streams = [process.stdout.fileno(), process.stderr.fileno()]
    reading = list(streams)
    with process.stdout, process.stderr:
        while streams[0] in reading:
            while outbox.backed_up():
                time.sleep(0.005)
            for source in select.select(reading, [], [])[0]:
                piece = os.read(source, 1 << 16)
                if piece:
                    outbox.event(events.ProgramOutput(name, streams.index(source), piece))
                else:
                    reading.remove(source)
        if reading and select.select(reading, [], [], 0)[0]:
            piece = os.read(reading[0], 1 << 20)
            if piece:
                outbox.event(events.ProgramOutput(name, 1, piece))
    outbox.event(events.ProgramOutput(name, 0, b""))
    child.ended.wait()
    return child.status


def write(name: str, data: bytes) -> None:
    with contextlib.suppress(BrokenPipeError, KeyError):
        _inputs[name].write(data)
        _inputs[name].flush()


def close(name: str) -> None:
    with contextlib.suppress(BrokenPipeError, KeyError):
        _inputs.pop(name).close()
