"""Running a program on the node, other than a job's."""

import contextlib
import os
import select
import signal
import subprocess
import threading
from typing import Any, Callable, Dict, List, Optional, Sequence

from muster.agent.runtime import children, ledger, native

_KEEP = 8 << 20  # of each stream, the end
NOT_FOUND, NOT_PERMITTED = 127, 126
OUT, ERRORS = 0, 1


class Process:
    """Runs in the first of `folders` that it can enter. `hear` gets the `streams` as they come,
    and by default keeps them in `said`. With `merge`, standard error goes to standard output."""

    def __init__(
        self,
        argv: List[str],
        env: Dict[str, str],
        folders: Sequence[str],
        hear: Optional[Callable[[int, bytes], None]] = None,
        streams: Sequence[int] = (OUT, ERRORS),
        merge: bool = False,
    ) -> None:
        paths, pipe = [native.path(folder) for folder in folders], subprocess.PIPE
        self.child = children.Child(
            argv,
            native.environment(env),
            cwd=next((path for path in paths if os.access(path, os.X_OK)), paths[0]),
            stdin=pipe,
            stdout=pipe,
            stderr=subprocess.STDOUT if merge else pipe,
        )
        self.said = bytearray(), bytearray()
        self.over = threading.Event()  # it has ended, and all that it said has been heard
        self._writing = threading.Lock()
        native.in_background(self._listen, streams, hear or self._keep)

    def write(self, data: bytes, last: bool = False) -> bool:
        """`last` ends its input. False if it has stopped reading."""
        stdin, rest = self.child.popen.stdin, memoryview(data)
        assert stdin
        with self._writing:
            with contextlib.suppress(BrokenPipeError):
                while rest and not stdin.closed:
                    rest = rest[os.write(stdin.fileno(), rest) :]
            if last:
                stdin.close()
        return not rest

    def kill(self, number: int = signal.SIGKILL) -> None:
        if not self.child.ended.is_set():
            with contextlib.suppress(OSError):
                os.killpg(self.child.pid, number)

    def _keep(self, stream: int, data: bytes) -> None:
        self.said[stream].extend(data)
        del self.said[stream][:-_KEEP]

    def _listen(self, streams: Sequence[int], hear: Callable[[int, bytes], None]) -> None:
        files = self.child.popen.stdout, self.child.popen.stderr
        reading = {f.fileno(): (n, f) for n, f in enumerate(files) if f and n in streams}
        poller = select.poll()
        for descriptor in reading:
            poller.register(descriptor, select.POLLIN)
        while reading:
            ended = self.child.ended.is_set()
            ready = poller.poll(50)
            if ended and not ready:
                break  # something that it left in the background holds the pipes
            for descriptor, _ in ready:
                piece = os.read(descriptor, 1 << 16)
                if piece:
                    hear(reading[descriptor][0], piece)
                else:
                    poller.unregister(descriptor)
                    reading.pop(descriptor)[1].close()
        for _, file in reading.values():
            file.close()
        self.child.ended.wait()
        self.over.set()


def run(
    argv: List[str],
    timeout: Optional[float] = None,
    env: Optional[Dict[str, str]] = None,
    cwd: str = "~",
    data: bytes = b"",
    lasting: bool = False,
) -> Dict[str, Any]:
    """`status`, `out` and `errors`, with `data` as standard input. After `timeout` the command is
    killed and not waited for, since it may be stuck in the kernel, and `status` is None.
    A `lasting` command goes on if the agent ends."""
    try:
        process = Process(argv, env or {}, [cwd, "/"] if cwd == "~" else [cwd])
    except (FileNotFoundError, PermissionError) as error:
        code = NOT_FOUND if isinstance(error, FileNotFoundError) else NOT_PERMITTED
        folder = native.path(cwd)
        name = argv[0] if cwd == "~" or os.path.isdir(folder) else native.fsdecode(folder)
        return {"status": code, "out": "", "errors": f"{name}: {os.strerror(error.errno or 0)}"}
    if lasting:
        ledger.let_go()
    native.in_background(process.write, data, True)
    process.over.wait(timeout)
    status = process.child.status
    process.kill()
    out, errors = (bytes(text).decode("utf-8", "replace") for text in process.said)
    return {"status": status, "out": out, "errors": errors}
