"""Running a short command on the node, and waiting for its result."""

import contextlib
import os
import select
import signal
import subprocess
import time
from typing import Any, Dict, List, Optional

from . import children, ledger, native

_KEEP = 8 << 20  # of each stream, the end
NOT_FOUND, NOT_PERMITTED = 127, 126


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
    variables = native.environment(env or {})
    folder = native.path(cwd)
    if cwd == "~" and not os.path.isdir(folder):
        folder = b"/"
    pipe = subprocess.PIPE
    try:
        child = children.Child(argv, variables, cwd=folder, stdin=pipe, stdout=pipe, stderr=pipe)
    except (FileNotFoundError, PermissionError) as error:
        status = NOT_FOUND if isinstance(error, FileNotFoundError) else NOT_PERMITTED
        name = native.cooked(folder) if not os.path.isdir(folder) else argv[0]
        return {"status": status, "out": "", "errors": f"{name}: {os.strerror(error.errno or 0)}"}
    if lasting:
        ledger.let_go()
    deadline = None if timeout is None else time.monotonic() + timeout
    process = child.popen
    assert process.stdin and process.stdout and process.stderr
    with process.stdin, process.stdout, process.stderr:
        out, errors = _exchange(child, data, deadline)
    ended = child.ended.wait(None if deadline is None else max(0, deadline - time.monotonic()))
    if not ended:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    return {"status": child.status if ended else None, "out": out, "errors": errors}


def _exchange(child: children.Child, data: bytes, deadline: Optional[float]) -> List[str]:
    process = child.popen
    assert process.stdin and process.stdout and process.stderr
    said = {process.stdout.fileno(): bytearray(), process.stderr.fileno(): bytearray()}
    sink, unsent = process.stdin.fileno(), memoryview(data)
    poller, reading = select.poll(), set(said)
    for source in said:
        poller.register(source, select.POLLIN)
    poller.register(sink, select.POLLOUT)
    while reading and (deadline is None or time.monotonic() < deadline):
        ended = child.ended.is_set()
        events = poller.poll(50)
        if ended and not events:
            break  # something that it left in the background holds the pipes
        for descriptor, _ in events:
            if descriptor == sink:
                try:
                    unsent = unsent[os.write(sink, unsent[: select.PIPE_BUF]) :]
                except BrokenPipeError:
                    unsent = unsent[:0]
                if not unsent:
                    poller.unregister(sink)
                    process.stdin.close()
            else:
                piece = os.read(descriptor, 1 << 16)
                said[descriptor] += piece
                del said[descriptor][:-_KEEP]
                if not piece:
                    poller.unregister(descriptor)
                    reading.remove(descriptor)
    return [text.decode("utf-8", "replace") for text in said.values()]
