"""The way to the controller. Posting never blocks, however slow the connection is."""

import os
import queue
import threading
import time
from typing import Any

from . import rpc, wire

_waiting: "queue.Queue[wire.Message]" = queue.Queue()


def post(header: wire.Header, payload: bytes = b"") -> None:
    _waiting.put((header, payload))


def event(fields: Any) -> None:
    """Send one of `events`."""
    post(*rpc.event(fields))


def backed_up() -> bool:
    """True when the connection is behind, and what can be left out should be."""
    return _waiting.qsize() > 4


def deliver_to(channel: int) -> None:
    threading.Thread(target=_deliver, args=(channel,), daemon=True).start()


def _deliver(channel: int) -> None:
    try:
        while True:
            header, payload = _waiting.get()
            for chunk in wire.encode(dict(header, at=time.monotonic()), payload):
                while chunk:
                    chunk = chunk[os.write(channel, chunk) :]
    except OSError:
        pass  # the controller is gone, which the worker learns from its input
