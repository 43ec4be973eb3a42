"""The `muster` command in a fork of a process that has imported it, which is most of a short
command's time. `fork_server.py` is that process."""

import functools
import json
import os
import selectors
import socket
import subprocess
import sys
import time
from pathlib import Path

from lab.machine import UID, USER


def run(arguments, cwd, env, timeout, machine=None):
    """Its exit status, output and errors. On a `machine` of the lab, it runs as the ordinary user.

    The streams are pipes, so that a background process which keeps one open holds the test up, as
    it would a user's script. Threads may call this at the same time.
    """
    request = {"arguments": arguments, "cwd": str(cwd), "env": env, "timeout": timeout}
    if machine:
        request["login"] = {"pid": machine.pid, "user": USER, "uid": UID}
    ours, theirs = socket.socketpair()
    (out, their_out), (err, their_err) = os.pipe(), os.pipe()
    sent = [theirs.detach(), their_out, their_err]
    with ours, open(out, "rb", 0), open(err, "rb", 0):
        try:
            socket.send_fds(_server()[0], [b"."], sent)
        finally:
            for descriptor in sent:
                os.close(descriptor)
        ours.sendall(json.dumps(request).encode() + b"\n")
        status, *streams = _read_all([ours.fileno(), out, err], timeout + 5)
    assert status, f"the command did not start:\n{streams[1]}"
    return int(status), *streams


@functools.cache
def _server():
    """Its socket and its process, which ends when the socket closes."""
    ours, theirs = socket.socketpair()
    with theirs:
        program = Path(__file__).with_name("fork_server.py")
        return ours, subprocess.Popen([sys.executable, "-I", "-B", program], stdin=theirs)


def _read_all(descriptors, seconds):
    read, deadline = {number: [] for number in descriptors}, time.monotonic() + seconds
    with selectors.DefaultSelector() as selector:
        for descriptor in descriptors:
            selector.register(descriptor, selectors.EVENT_READ)
        while selector.get_map():
            ready = selector.select(deadline - time.monotonic())
            assert ready, f"the command's output is still open after {seconds} s"
            for key, _ in ready:
                read[key.fd].append(data := os.read(key.fd, 1 << 16))
                if not data:
                    selector.unregister(key.fd)
    return [b"".join(parts).decode("utf-8", "replace") for parts in read.values()]
