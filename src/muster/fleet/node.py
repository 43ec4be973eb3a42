"""The controller's end of one agent: calls, events and the lease."""

from __future__ import annotations

import asyncio
import errno
import itertools
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, ParamSpec, Protocol, TypeVar

from muster.agent.probes import facts
from muster.agent.runtime import commands, events, guardian, rpc, wire
from muster.backends.base import Allocation
from muster.core import debug
from muster.core.cluster import Host
from muster.core.codec import from_plain
from muster.core.durations import format_duration
from muster.core.errors import HostError
from muster.core.text import last_words
from muster.fleet.lease import Lease

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class Address:
    interface: str
    address: str
    prefix: int = 0
    mbit_s: int = 0
    mtu: int = 0
    driver: str = ""
    roce: bool = False  # it is Ethernet, and its adapter does RDMA
    default_route: bool = False

    @property
    def is_gaudis(self) -> bool:
        return self.driver.startswith("habanalabs")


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
    setting_files: tuple[str, ...] = ()  # those of their values that are files there
    link_local: tuple[str, ...] = ()  # interfaces that are up and have such an address
    plugin_script: str = ""  # a cloud's, which switches its NCCL plugin on
    rdma: bool = False  # it has InfiniBand, RoCE, EFA or Slingshot devices
    rocr_devices: str | None = None  # ROCR_VISIBLE_DEVICES, as a job inherits it


@dataclass(frozen=True)
class Ran:
    status: int | None  # None after the timeout, 127 for a missing program, minus N for signal N
    out: str
    errors: str

    @property
    def last_words(self) -> str:
        return last_words(self.errors) or last_words(self.out) or f"exit status {self.status or 0}"


class Link(Protocol):
    """A stream of bytes to an agent. Its maker sends the other direction to `Node.receive`."""

    errors: bytes

    def write(self, data: bytes) -> None: ...

    async def finish(self, grace: float) -> int: ...


class CallError(HostError):
    """The agent is well, but the node's operating system refused."""

    def __init__(self, host: str, text: str, number: int | None) -> None:
        full = number in (errno.ENOSPC, errno.EDQUOT)
        advice = "Free some space, or set `storage`." if full else ""
        super().__init__(host, f"says: {text}", advice, "disk-full" if full else "environment")
        self.errno = number


class Lost(NamedTuple):
    """The last event of a node."""

    error: HostError


class Node:
    link: Link
    allocation = Allocation()  # the Fleet sets its backend's

    def __init__(self, host: Host) -> None:
        self.host = host
        self.name = host.name
        self.facts = Facts()
        self.lost: HostError | None = None
        self.silent = False  # lost by silence: its ranks may run until their own lease ends
        self.fenced = False  # another agent has seen this one end
        self.lease = Lease()
        self.silence = 0.0
        # What to do once it is `cut_off`. The node is not given up while that lasts.
        self.reconnect: Callable[[], Awaitable[None]] | None = None
        self.resumable = False  # the agent may outlive the end of its link
        self.hides_breaks = False  # see Transport
        self.image_id = ""  # of the image that a Provider made it from
        self.decoder = wire.Decoder()
        self._loop = asyncio.get_running_loop()
        self.hello: asyncio.Future[events.Hello | None] = self._loop.create_future()
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._subscribers: dict[str, list[Callable[[dict[str, Any]], None]]] = {}
        self._ids = itertools.count()
        self._born = self._heard = time.monotonic()
        self._stamp: float | None = None  # the node's clock on its latest message
        # Time is counted in renewals and not by the clock, so that a controller that was itself
        # held up does not blame its hosts. `_counted` is when the stamp came that the lease has.
        self._now = self._stamped = self._counted = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._recovery: asyncio.Future[None] | None = None
        self._closed: HostError | None = None  # the link has ended, and none has replaced it yet
        # After `move_to`: the second agent whose link is in use, and for that one, whom it serves.
        self._carrier = self._served = self
        # Each side counts what it has had, so that after a break the rest is sent again.
        self._unconfirmed: deque[wire.Message] = deque()
        self._received = self._bytes_to_confirm = 0
        self.subscribe(events.Hello, self.hello.set_result)
        self.subscribe(events.Alive, self._confirm)

    @property
    def greeting(self) -> events.Hello:
        hello = self.hello.result()
        assert hello
        return hello

    @property
    def agent(self) -> dict[str, Any]:
        """What names this agent's process on its node."""
        return self.greeting.agent

    @property
    def overdue(self) -> bool:
        return bool(self._closed) or self.silence > 2 * self.lease.interval

    @property
    def lag(self) -> float:
        """The age of the agent's lease, as far as this connection has confirmed it."""
        return self._now - self._counted

    @property
    def cut_off(self) -> bool:
        """Also if only the way to the node is blocked."""
        return bool(self._closed) or self.lag >= self.lease.first_try

    @property
    def lease_over_by(self) -> float:
        """When the agent must have ended its ranks if it has not heard from us, by our clock."""
        return 0 if self.fenced else self._heard + self.lease.allowance + guardian.GRACE + 1

    def note_renewal(self) -> None:
        """The lease is about to be renewed by another way."""
        self._heard = time.monotonic()

    def hold(self, lease: float, nodes: int = 1) -> None:
        """After the hello: start the lease."""
        self.lease = Lease(lease, self._heard - self._born, nodes)
        self._renew()

    async def begin(self, lease: float, nodes: int = 1) -> None:
        """After the hello: start the lease and learn the node's facts."""
        self.hold(lease, nodes)
        self.facts = from_plain(Facts, await self.call(facts.gather))

    def subscribe(self, kind: type[T], handler: Callable[[T], None]) -> Callable[[], None]:
        """Give `handler` each event of this kind, until the function that is returned is called."""

        def deliver(fields: dict[str, Any]) -> None:
            handler(kind(**fields))

        subscribers = self._subscribers.setdefault(rpc.name_of(kind), [])
        subscribers.append(deliver)
        return lambda: subscribers.remove(deliver)

    async def call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a function of `muster.agent` on the node. Raises HostError."""
        if self.lost:
            raise self.lost
        number = next(self._ids)
        reply = self._calls[number] = self._loop.create_future()
        header = {"call": rpc.name_of(function), "id": number}
        message = rpc.pack(header, rpc.by_name(function, args, kwargs))
        self._send(*message)
        self._unconfirmed.append(message)
        debug.log.debug("%s: call %d, %s", self.name, number, header["call"])
        try:
            result: T = await reply
            debug.log.debug("%s: call %d returned", self.name, number)
            return result
        finally:
            del self._calls[number]

    async def run(
        self,
        argv: Sequence[str],
        timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str = "~",
        data: bytes | None = None,
        lasting: bool = False,
    ) -> Ran:
        """Run a short command on the node, with `data` as its input. Raises HostError."""
        call = self.call(
            commands.run, list(argv), timeout, dict(env or {}), cwd, data or b"", lasting
        )
        return Ran(**await call)

    def receive(self, data: bytes) -> None:
        """Bytes from the link that started this agent; none means that it has ended."""
        node = self._served
        if node._carrier is not self:
            return
        if data:
            node._take(data)
            return
        said = last_words(self.link.errors.decode(errors="replace"), 1)
        detail = f" ({said})" if said else ""
        advice = "Check that the host is up, and that nothing there ended Muster's agent."
        node._closed = HostError(self.name, f"was lost: its connection closed{detail}", advice)
        if node.lost or not (node.resumable and node._recovering()):
            node.lose(node._closed)

    async def move_to(self, second: Node) -> None:
        """Go on by the link of `second`, after its `takeover.attach`. Raises HostError."""
        if second.lost:
            raise second.lost
        old, self.link = self.link, second.link
        self._carrier, second._served, self._closed = second, self, None
        self.silence, self._counted, self._stamped = 0, self._now, self._now
        for header, payload in [({}, b""), *self._unconfirmed]:
            self._send(header, payload)
        await old.finish(0)

    async def close(self, grace: float = 5.0) -> int:
        """End the agent, which ends whatever it still runs. Returns the link's exit status."""
        self.lose(HostError(self.name, "is no longer connected"))
        if self._recovery:
            await asyncio.wait([self._recovery])
        if self.resumable:
            self._send({"end": True})
        return await self.link.finish(0 if self.silent else grace)

    def _send(self, header: wire.Header, payload: bytes = b"") -> None:
        header = header | {"seen": self._stamp, "ack": self._received}
        self.link.write(b"".join(wire.encode(header, payload)))
        self._bytes_to_confirm = 0

    def _take(self, data: bytes) -> None:
        self.silence = 0
        for header, payload in self._carrier.decoder.feed(data):
            if self.lost:
                return
            self._heard, self._stamp, self._stamped = time.monotonic(), header["at"], self._now
            self._received += 1
            self._bytes_to_confirm += len(payload)
            while self._unconfirmed and self._unconfirmed[0][0]["id"] < header["ack"]:
                self._unconfirmed.popleft()
            if "event" in header:
                self._publish(header["event"], rpc.unpack(header, payload))
            else:
                self._settle(header, payload)
        if self._bytes_to_confirm >= wire.CONFIRM_AFTER:
            self._send({})

    def _settle(self, header: wire.Header, payload: bytes) -> None:
        reply = self._calls.get(header["id"])
        if reply is None or reply.done():
            return
        if "error" in header:
            reply.set_exception(CallError(self.name, header["error"], header["errno"]))
        else:
            reply.set_result(rpc.unpack(header, payload)["result"])

    def _publish(self, kind: str, fields: dict[str, Any]) -> None:
        for deliver in list(self._subscribers.get(kind, ())):
            try:
                deliver(fields)
            except Exception as error:  # the other subscribers, and later messages, must not suffer
                self._loop.call_exception_handler({"message": f"on {kind}", "exception": error})

    def _confirm(self, alive: events.Alive) -> None:
        self._counted = max(self._counted, alive.since)

    def _renew(self) -> None:
        lease = self.lease
        self._now += lease.interval
        if not self._recovering() and self.silence >= lease.timeout:
            self.silent = True
            problem = f"was silent for {format_duration(lease.timeout)}"
            advice = "Check the host and the network. `host_timeout` sets how long Muster waits."
            self.lose(HostError(self.name, problem, advice))
            return
        self.silence += lease.interval
        self._send({"lease": lease.allowance, "since": self._stamped, "resumable": self.resumable})
        self._timer = self._loop.call_later(lease.interval, self._renew)

    def _recovering(self) -> bool:
        """Begins to, if the node is cut off. One failed recovery is the last for that break."""
        if self._recovery and self._recovery.done() and not self.cut_off:
            self._recovery = None
        if self.cut_off and self.reconnect and not self._recovery:
            self._recovery = asyncio.ensure_future(self._recover(self.reconnect))
        return bool(self._recovery and not self._recovery.done())

    async def _recover(self, reconnect: Callable[[], Awaitable[None]]) -> None:
        # ssh exits with 0 when the agent has ended in order, which leaves nothing to go back to.
        if not self._closed or await self.link.finish(1) or self.hides_breaks:
            await reconnect()
        if self._closed:
            self.silent = self.silence >= self.lease.timeout
            self.lose(self._closed)
        elif not self.cut_off:
            self._recovery = None

    def lose(self, error: HostError) -> None:
        if self.lost:
            return
        self.lost = error
        if self._timer:
            self._timer.cancel()
        if self._recovery:
            self._recovery.cancel()
        if not self.hello.done():
            self.hello.set_result(None)
        for reply in self._calls.values():
            if not reply.done():
                reply.set_exception(error)
        self._publish(rpc.name_of(Lost), {"error": error})
