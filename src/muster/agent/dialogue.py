"""Programs that stay up between calls, and answer each line of their input with a marked line."""

import collections
import contextlib
import os
import queue
import signal
import subprocess
import tempfile
import threading
from typing import Any, Deque, Dict, List, Optional

from . import children, native


class _Program:
    def __init__(self, argv: List[str], env: Dict[str, str], mark: str, package: bytes) -> None:
        # A file with no name needs no folder on the node, and cannot be left behind.
        self.package = tempfile.TemporaryFile()  # noqa: SIM115
        self.package.write(package)
        self.package.flush()
        env = dict(env, MUSTER_PACKAGE=f"/proc/{os.getpid()}/fd/{self.package.fileno()}")
        variables = native.environment(env)
        pipe = subprocess.PIPE
        self.child = children.Child(
            argv, variables, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT
        )
        self.replies: "queue.Queue[Optional[str]]" = queue.Queue()
        self.other_lines: Deque[str] = collections.deque(maxlen=20)
        threading.Thread(target=self._listen, args=(mark,), daemon=True).start()

    def _listen(self, mark: str) -> None:
        assert self.child.popen.stdout
        with self.child.popen.stdout as output:
            for data in output:
                line = data.decode("utf-8", "replace").strip()
                if line.startswith(mark):
                    self.replies.put(line[len(mark) :])
                elif line:
                    self.other_lines.append(line[:500])
        self.replies.put(None)


_programs: Dict[str, _Program] = {}


def start(name: str, argv: List[str], env: Dict[str, str], mark: str, data: bytes) -> None:
    """The program finds `data` in the file $MUSTER_PACKAGE."""
    stop(name)
    _programs[name] = _Program(argv, env, mark, data)


def ask(name: str, line: str, timeout: float) -> Dict[str, Any]:
    """`reply`; or None, with `ended` and the last `lines` that the program printed."""
    program = _programs[name]
    assert program.child.popen.stdin
    with contextlib.suppress(OSError):
        os.write(program.child.popen.stdin.fileno(), line.encode() + b"\n")
    try:
        reply, ended = program.replies.get(timeout=timeout), True
    except queue.Empty:
        reply, ended = None, False
    if reply is not None:
        return {"reply": reply}
    return {"reply": None, "ended": ended, "lines": list(program.other_lines)}


def stop(name: str) -> None:
    program = _programs.pop(name, None)
    if program:
        process = program.child.popen
        assert process.stdin
        if not program.child.ended.is_set():
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
        program.child.ended.wait(5)
        process.stdin.close()
        program.package.close()
