"""Answers the controller's calls until its input ends, its lease runs out or it is told to go."""

import importlib
import os
import select
import signal
import threading
import traceback
from typing import Iterable

from . import children, lease, ledger, outbox, processes, termination, wire


def serve(lifeline: int, ending: Iterable[int]) -> None:
    """Return when it is time to end everything. `lifeline` closes when the guardian dies."""
    source, sink = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    signalled, alarm = os.pipe()
    for number in ending:
        signal.signal(number, lambda *_: os.write(alarm, b"!"))
    termination.listen()
    outbox.deliver_to(sink)
    unkillable = ledger.clear_remains()
    outbox.event("hello", unkillable=unkillable, agent=processes.identity(), door=lease.door)

    decoder = wire.Decoder()
    try:
        while True:
            # The timeout is short because a signal may go to another thread and not wake this one.
            ready = select.select([source, lifeline, signalled, lease.stamps], [], [], 0.25)[0]
            if lease.is_over():
                return
            if lease.stamps in ready:
                lease.take_stamps()
                continue
            if not ready:
                continue
            data = os.read(source, 1 << 20) if ready == [source] else b""
            if not data:
                return
            for header, payload in decoder.feed(data):
                lease.renew(header.get("seen"))
                if "call" in header:
                    threading.Thread(target=_answer, args=(header, payload), daemon=True).start()
                else:
                    lease.grant(header["lease"])
                    outbox.event("alive", since=header["since"])
    finally:
        children.forbid_more()


def _answer(header: wire.Header, payload: bytes) -> None:
    """Each call has a thread, so that one stuck on a dead mount holds up no other."""
    reply = {"id": header["id"]}
    try:
        module, function = header["call"].split(".")
        arguments = (
            dict(header["arguments"], data=payload) if header["data"] else header["arguments"]
        )
        result = getattr(importlib.import_module("." + module, __package__), function)(**arguments)
    except OSError as error:
        name = error.filename
        name = name.decode("utf-8", "replace") if isinstance(name, bytes) else name
        text = (error.strerror or str(error)) + (f": {name}" if name else "")
        outbox.post(dict(reply, error=text, errno=error.errno))
    except Exception:
        outbox.post(dict(reply, error=traceback.format_exc(), errno=None))
    else:
        if isinstance(result, bytes):
            outbox.post(reply, result)
        else:
            outbox.post(dict(reply, result=result))
