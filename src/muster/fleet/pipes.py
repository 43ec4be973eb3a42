"""A child process whose pipes the event loop serves.

asyncio's own subprocesses cost a thread each, and wait for pipes that ssh's background master may
keep open.
"""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import os
import signal
import subprocess
from collections import deque
from collections.abc import Callable, Mapping, Sequence

from muster.core import debug

_WIDE_PIPE = 1 << 20  # the most that Linux gives an ordinary user


class Piped:
    """Gives what `argv` prints to `on_output`, and then an empty piece for the end."""

    def __init__(
        self,
        argv: Sequence[str],
        on_output: Callable[[bytes], None],
        env: Mapping[str, str] | None = None,
        on_errors: Callable[[bytes], None] = lambda data: None,
    ) -> None:
        self.errors = b""  # the end of standard error
        self._on_output = on_output
        self._on_errors = on_errors
        self._unsent: deque[memoryview] = deque()
        self._behind = self._wide = False
        self._loop = asyncio.get_running_loop()
        pipe = subprocess.PIPE
        # Its own session keeps the terminal's Ctrl-C from it, so that jobs can be ended in order.
        self._process = process = subprocess.Popen(
            argv, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0, env=env, start_new_session=True
        )
        assert process.stdin and process.stdout and process.stderr
        self._stdin, self._stdout, self._stderr = process.stdin, process.stdout, process.stderr
        for file in (self._stdin, self._stdout, self._stderr):
            os.set_blocking(file.fileno(), False)
        self._loop.add_reader(self._stdout, self._read_output)
        self._loop.add_reader(self._stderr, self._read_errors)

    def write(self, data: bytes) -> None:
        if self._stdin.closed:
            return
        # Only for bulk data, because a user's pipes share one allowance.
        if len(data) > _WIDE_PIPE * 3 // 4 and not self._wide:
            self._wide = True
            with debug.suppress(AttributeError, OSError):  # Linux alone has it
                fcntl.fcntl(self._stdin, fcntl.F_SETPIPE_SZ, _WIDE_PIPE)
        self._unsent.append(memoryview(data))
        self._flush()

    def close_input(self) -> None:
        if not self._stdin.closed:
            self._loop.remove_writer(self._stdin)
            self._stdin.close()

    async def finish(self, grace: float) -> int:
        """End the input, kill the process if it is still there after `grace`, and tidy up."""
        self.close_input()
        deadline, pause = self._loop.time() + grace, 0.002
        try:
            while self._process.poll() is None and self._loop.time() < deadline:
                await asyncio.sleep(pause)
                pause = min(0.05, pause * 1.5)
        finally:
            if self._process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)
            status = self._process.wait()
            if not self._stderr.closed:
                self._read_errors()
            for file in (self._stdout, self._stderr):
                if not file.closed:
                    self._loop.remove_reader(file)
                    file.close()
        return status

    def _flush(self) -> None:
        try:
            while self._unsent:
                written = os.write(self._stdin.fileno(), self._unsent[0])
                if rest := self._unsent.popleft()[written:]:
                    self._unsent.appendleft(rest)
                    break
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # it has gone, which the end of its output will tell
        # Only on a change: asking the loop costs more than the write, for each lease of each node.
        if self._unsent and not self._behind:
            self._loop.add_writer(self._stdin, self._flush)
        elif self._behind and not self._unsent:
            self._loop.remove_writer(self._stdin)
        self._behind = bool(self._unsent)

    def _read_output(self) -> None:
        data = self._stdout.read(1 << 18)
        if data == b"":
            self._loop.remove_reader(self._stdout)
        if data is not None:
            self._on_output(data)

    def _read_errors(self) -> None:
        data = self._stderr.read(1 << 16)
        if data == b"":
            self._loop.remove_reader(self._stderr)
        elif data is not None:
            self.errors = (self.errors + data)[-8000:]
            self._on_errors(data)


async def capture(
    argv: Sequence[str], timeout: float, env: Mapping[str, str] | None = None, data: bytes = b""
) -> tuple[int, str, str]:
    """Run a short helper program. Returns its status, output and errors."""
    pieces: list[bytes] = []
    ended = asyncio.Event()
    child = Piped(argv, lambda piece: pieces.append(piece) if piece else ended.set(), env)
    child.write(data)  # no more than a pipe holds
    child.close_input()
    try:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(ended.wait(), timeout)
    finally:
        status = await child.finish(1 if ended.is_set() else 0)
    return status, b"".join(pieces).decode(errors="replace"), child.errors.decode(errors="replace")
