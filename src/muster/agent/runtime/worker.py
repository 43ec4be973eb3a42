"""Answers the controller's calls until the controller ends, or the lease runs out."""

import os
import select
import signal
import traceback
from typing import Iterable, Optional

from muster.agent.runtime import (
    children,
    events,
    lease,
    ledger,
    native,
    outbox,
    processes,
    rpc,
    takeover,
    termination,
    wire,
)


class _Input:
    """What the controller sends, by whichever connection is in use."""

    def __init__(self, source: int, sink: int) -> None:
        self.source: Optional[int] = source
        self._login = takeover.Login(sink)
        self._decoder = wire.Decoder()
        self._new_sink: Optional[int] = None
        self._resumable = False  # the controller would come back by a new connection

    def switch(self, door: int) -> None:
        pipes = takeover.accept(door, self.source)
        if pipes:
            ledger.set_waiting([])
            if self._new_sink is not None:
                os.close(self._new_sink)
            (self.source, self._new_sink), self._decoder = pipes, wire.Decoder()

    def read(self, source: int) -> bool:
        """False when it is time to end."""
        try:
            data = os.read(source, 1 << 20)
        except ConnectionError:
            data = b""
        if not data:
            self.source = None
            os.close(source)
            return self._may_wait()
        if takeover.first:
            self.source = None
            native.in_background(self._login.carry, data, source)
            return True
        return all(self._take(*message) for message in self._decoder.feed(data))

    def _may_wait(self) -> bool:
        if not takeover.connection:  # a second agent judges its own
            if not self._resumable:
                return False
            native.in_background(self._login.end_unless_broken)
        from muster.agent.job import control as job

        ledger.set_waiting(job.run_dirs())
        return True

    def _take(self, header: wire.Header, payload: bytes) -> bool:
        lease.renew(header["seen"])
        outbox.confirm(header["ack"])
        if self._new_sink is not None:  # only now is it known where the old connection stopped
            outbox.deliver_to(self._new_sink)
            self._new_sink = None
        if "call" in header and header["id"] >= outbox.next_call:
            outbox.next_call = header["id"] + 1
            native.in_background(_answer, header, payload)
        elif "lease" in header:
            lease.grant(header["lease"])
            self._resumable = header["resumable"]
            outbox.event(events.Alive(header["since"]))
        return "end" not in header


def serve(lifeline: int, ending: Iterable[int]) -> None:
    """Return when it is time to end everything. `lifeline` closes when the guardian dies."""
    connection = _Input(os.dup(0), os.dup(1))
    outbox.deliver_to(os.dup(1))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    (signalled, alarm), (door, entrance) = os.pipe(), os.pipe()
    for number in ending:
        signal.signal(number, lambda *_: os.write(alarm, b"!"))
    termination.listen()
    outbox.event(events.Hello(processes.identity(), entrance, ledger.clear_remains()))
    try:
        while True:
            # The pipe to a first agent shows as ready when that agent has closed it.
            ends = [lifeline, signalled] + ([takeover.first.onward] if takeover.first else [])
            inputs = [door] if connection.source is None else [door, connection.source]
            # The timeout is short because a signal may go to another thread and not wake this one.
            ready = select.select(ends + inputs, [], [], 0.25)[0]
            if lease.is_over() or set(ends).intersection(ready):
                return
            if door in ready:
                connection.switch(door)
            elif ready and not connection.read(ready[0]):
                return
    finally:
        children.forbid_more()


def _answer(header: wire.Header, payload: bytes) -> None:
    """Each call has a thread, so that one stuck on a dead mount holds up no other."""
    reply = {"id": header["id"]}
    try:
        result = rpc.find(header["call"])(**rpc.unpack(header, payload))
    except OSError as error:
        outbox.post(dict(reply, error=native.explain(error), errno=error.errno))
    except Exception:
        outbox.post(dict(reply, error=traceback.format_exc(), errno=None))
    else:
        outbox.post(*rpc.pack(reply, {"result": result}))
