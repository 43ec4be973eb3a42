"""The controller's end of one agent: calls, events and the lease."""

from __future__ import annotations

import asyncio
import errno
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from muster.agent import guardian, wire
from muster.core.cluster import Host
from muster.core.codec import from_plain
from muster.core.durations import format_duration
from muster.core.errors import HostError
from muster.core.text import screen_lines


@dataclass(frozen=True)
class Address:
    interface: str
    address: str
    prefix: int = 0
    mbit_s: int = 0
    mtu: int = 0


@dataclass(frozen=True)
class Facts:
    """What `agent.facts.gather` found."""

    hostname: str = ""
    home: str = "~"
    system: str = ""
    kernel: str = ""
    python: str = ""
    vendor: str = ""
    accelerators: int = 0
    driver: str = ""
    addresses: tuple[Address, ...] = ()
    ssh_address: str = ""  # the node's own address on the connection that we came in through
    bash: bool = True
    # Network variables that the host sets itself: the value, and where.
    settings: dict[str, tuple[str, ...]] = field(default_factory=dict)
    rdma: bool = False  # it has InfiniBand, RoCE, EFA or Slingshot devices


@dataclass(frozen=True)
class Ran:
    status: int | None  # None after the timeout, 127 for a missing program, minus N for signal N
    out: str
    errors: str


class Link(Protocol):
    """A stream of bytes to an agent. Its maker sends the other direction to `Node.receive`."""

    errors: bytes

    def write(self, data: bytes) -> None: ...

    async def finish(self, patience: float) -> int: ...


class CallError(HostError):
    """The agent is well, but the node's operating system refused."""

    def __init__(self, host: str, text: str, number: int | None) -> None:
        full = number in (errno.ENOSPC, errno.EDQUOT)
        advice = "Free some space, or set `storage`." if full else ""
        super().__init__(host, f"says: {text}", advice, "disk-full" if full else "environment")
        self.errno = number


class Node:
    link: Link

    def __init__(self, host: Host) -> None:
        self.host = host
        self.name = host.name
        self.facts = Facts()
        self.lost: HostError | None = None
        self.silent = False  # lost by silence: its ranks may run until their own lease ends
        # Gets each event of the agent's, and {"event": "lost"} at the end.
        self.on_event: Callable[[wire.Header, bytes], None] = lambda header, payload: None
        self.decoder = wire.Decoder()
        self._loop = asyncio.get_running_loop()
        self.hello: asyncio.Future[wire.Header | None] = self._loop.create_future()
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._ids = itertools.count()
        self._silence = 0.0
        self._lease = 0.0
        self._heard = time.monotonic()
        self._stamp: float | None = None  # the node's clock on its latest message
        self._timer: asyncio.TimerHandle | None = None

    @property
    def agent(self) -> dict[str, Any]:
        """What names this agent's process on its node."""
        return dict((self.hello.result() or {})["agent"])

    @property
    def overdue(self) -> bool:
        return self._silence > 2 * self._interval

    @property
    def lease_over_by(self) -> float:
        """When the agent must have ended its ranks if it has not heard from us, by our clock."""
        return self._heard + self._allowance + guardian.GRACE + 1

    @property
    def _interval(self) -> float:
        return min(2.0, self._lease / 8)

    @property
    def _allowance(self) -> float:
        """The agent's lease. It counts from a message that it sent up to two renewals ago."""
        return self._lease + 2 * self._interval

    async def begin(self, lease: float) -> None:
        """After the hello: start the lease and learn the node's facts."""
        self._lease = lease
        self._renew()
        self.facts = from_plain(Facts, await self.call("facts.gather"))

    async def call(self, function: str, data: bytes | None = None, **arguments: Any) -> Any:
        """Call `module.function` of the agent. Raises HostError."""
        if self.lost:
            raise self.lost
        number = next(self._ids)
        reply = self._calls[number] = self._loop.create_future()
        header = {"call": function, "id": number, "arguments": arguments, "data": data is not None}
        self._send(header, data or b"")
        try:
            return await reply
        finally:
            del self._calls[number]

    async def run(
        self,
        argv: Sequence[str],
        timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str = "~",
        data: bytes | None = None,
    ) -> Ran:
        """Run a short command on the node, with `data` as its input. Raises HostError."""
        arguments = {"argv": list(argv), "timeout": timeout, "env": dict(env or {}), "cwd": cwd}
        return Ran(**await self.call("commands.run", data, **arguments))

    def receive(self, data: bytes) -> None:
        """Bytes from the agent; none means that the link has ended."""
        if not data:
            said = [line for line in screen_lines(self.link.errors, 200) if line.strip()]
            detail = f" ({said[-1]})" if said else ""
            advice = "Check that the host is up, and that nothing there ended Muster's agent."
            self.lose(HostError(self.name, f"was lost: its connection closed{detail}", advice))
        self._silence = 0
        for header, payload in self.decoder.feed(data):
            if not self.lost:
                self._heard, self._stamp = time.monotonic(), header.get("at", self._stamp)
            if "event" not in header:
                self._settle(header, payload)
            elif header["event"] == "hello" and not self.hello.done():
                self.hello.set_result(header)
            elif header["event"] != "alive" and not self.lost:
                self.on_event(header, payload)

    async def close(self, patience: float = 5.0) -> int:
        """End the agent, which ends whatever it still runs. Returns the link's exit status."""
        self.lose(HostError(self.name, "is no longer connected"))
        return await self.link.finish(0 if self.silent else patience)

    def _send(self, header: wire.Header, payload: bytes = b"") -> None:
        self.link.write(b"".join(wire.encode(header | {"seen": self._stamp}, payload)))

    def _settle(self, header: wire.Header, payload: bytes) -> None:
        reply = self._calls.get(header["id"])
        if reply is None or reply.done():
            return
        if "error" in header:
            reply.set_exception(CallError(self.name, header["error"], header["errno"]))
        else:
            reply.set_result(header.get("result", payload))

    def _renew(self) -> None:
        # Silence is counted in renewals that went unanswered and not by the clock, so that a
        # controller that was itself held up does not blame its hosts.
        lease = self._lease
        if self._silence >= lease:
            self.silent = True
            advice = "Check the host and the network. `host_timeout` sets how long Muster waits."
            self.lose(HostError(self.name, f"was silent for {format_duration(lease)}", advice))
            return
        self._silence += self._interval
        self._send({"lease": self._allowance})
        self._timer = self._loop.call_later(self._interval, self._renew)

    def lose(self, error: HostError) -> None:
        if self.lost:
            return
        self.lost = error
        if self._timer:
            self._timer.cancel()
        if not self.hello.done():
            self.hello.set_result(None)
        for reply in self._calls.values():
            if not reply.done():
                reply.set_exception(error)
        self.on_event({"event": "lost"}, b"")
