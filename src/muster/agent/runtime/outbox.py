"""The way to the controller. Posting never blocks, however slow the connection is.

A message is kept until the controller has confirmed it, so that a new connection can go on where a
broken one stopped.
"""

import collections
import os
import threading
import time
from typing import Any, Deque, Optional

from muster.agent.runtime import rpc, wire

_MOST_KEPT = 8 * wire.CONFIRM_AFTER

_changed = threading.Condition()
_unsent: Deque[wire.Message] = collections.deque()
_sent: Deque[wire.Message] = collections.deque()
_confirmed = _kept_bytes = 0
_sink: Optional[int] = None
next_call = 0  # the calls before this one have arrived, which each message confirms in its turn


def post(header: wire.Header, payload: bytes = b"") -> None:
    global _kept_bytes
    with _changed:
        _unsent.append((header, payload))
        _kept_bytes += len(payload)
        _changed.notify_all()


def event(fields: Any) -> None:
    """Send one of `events`."""
    post(*rpc.event(fields))


def backed_up() -> bool:
    """True when the connection is behind, and what can wait or be left out should."""
    return len(_unsent) > 4 or _kept_bytes > _MOST_KEPT


def confirm(count: int) -> None:
    """The controller has had this many messages."""
    global _confirmed, _kept_bytes
    with _changed:
        while _confirmed < count:
            _kept_bytes -= len(_sent.popleft()[1])
            _confirmed += 1


def deliver_to(sink: int) -> None:
    """Write all that is not confirmed to `sink`, which is closed when another takes its place."""
    global _sink
    with _changed:
        _sink = sink
        _unsent.extendleft(reversed(_sent))
        _sent.clear()
        _changed.notify_all()
    threading.Thread(target=_deliver, args=(sink,), daemon=True).start()


def _deliver(sink: int) -> None:
    try:
        while True:
            with _changed:
                _changed.wait_for(lambda: _unsent or _sink != sink)
                if _sink != sink:
                    return
                header, payload = _unsent.popleft()
                _sent.append((header, payload))
            wire.write(sink, dict(header, at=time.monotonic(), ack=next_call), payload)
    except OSError:
        pass  # the connection has gone, which the worker learns from its input
    finally:
        os.close(sink)
