"""A results folder on another host, or inside a cluster. `service` is the other end."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import os
import shlex
import signal
import subprocess
import tempfile
import typing
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import IO, Concatenate, ParamSpec, TypeVar

from muster import backends
from muster.agent.runtime import files, rpc, wire
from muster.app import archive
from muster.app.archive import NO_PYTHON, python_finder
from muster.app.hangup import Hangup, handling
from muster.app.messages import replay
from muster.app.remote.service import Session
from muster.backends.provider import ControllerTransport
from muster.backends.ssh.transport import SshTransport
from muster.core import debug
from muster.core.cluster import Cluster, Host, Ssh
from muster.core.codec import from_plain, to_plain
from muster.core.container import Container
from muster.core.errors import InputError, MusterError
from muster.core.observer import Observer
from muster.core.record import RunRecord
from muster.core.shell import quote_path
from muster.fleet.fleet import Fleet
from muster.fleet.interrupts import run_interruptibly
from muster.fleet.node import Node
from muster.fleet.transport import NoHello

P = ParamSpec("P")
T = TypeVar("T")

_PROGRAMS = "~/.cache/muster"
_LEASE = 60.0


@dataclass(frozen=True)
class Caller:
    """This side of a call. With `hangup`, Ctrl-C is passed on and a hangup is not."""

    observer: Observer
    write: Callable[[bytes], None] = lambda data: None  # takes the text of logs
    hangup: Hangup | None = None


@dataclass
class Remote:
    host: Host
    out: str  # the results folder there
    ssh: Ssh = field(default_factory=Ssh)
    pythons: tuple[str, ...] = archive.USUAL_PYTHONS
    cluster: Cluster | None = None  # from `Backend.for_controller`; without it, SSH leads there

    def __post_init__(self) -> None:
        self._reached = False
        self.transport: ControllerTransport | None = None  # once `cluster` has been reached

    def __str__(self) -> str:
        return f"{self.host.name}:{self.out}"

    def on_node(self, work: Callable[[Node], Awaitable[T]], observer: Observer) -> T:
        """It also sees to it that the host has this version of the controller."""

        async def connected() -> T:
            cluster = self.cluster or Cluster((self.host,), self.ssh)
            async with Fleet(cluster, _LEASE, observer.note) as fleet:
                if isinstance(fleet.transport, ControllerTransport):
                    self.transport = fleet.transport
                node, name = await fleet.connect(self.host), archive.name()
                if not await node.call(files.matching, folder=_PROGRAMS, patterns=[name]):
                    await node.call(files.write, data=archive.content(), path=f"{_PROGRAMS}/{name}")
                self._reached = True
                return await work(node)

        return run_interruptibly(connected())

    def call(
        self,
        caller: Caller,
        function: Callable[Concatenate[Session, P], T],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Run a function of `service` on the host."""
        observer, hangup = caller.observer, caller.hangup
        # This explains a refused login, and replaces a dead connection or a node that has ended.
        if self.cluster or not self._reached:
            self.on_node(lambda node: asyncio.sleep(0), observer)
        values = to_plain(rpc.by_name(function, args, kwargs, skip=1))
        request = rpc.pack({"call": rpc.name_of(function)}, values)
        records: dict[str, RunRecord] = {}
        pipe, greeted = subprocess.PIPE, False
        with contextlib.ExitStack() as stack:
            errors = stack.enter_context(tempfile.TemporaryFile())
            ssh = subprocess.Popen(
                self._argv(), stdin=pipe, stdout=pipe, stderr=errors, start_new_session=True
            )
            stack.enter_context(ssh)
            stack.callback(ssh.terminate)
            assert ssh.stdin and ssh.stdout
            for header, payload in wire.read(ssh.stdout.fileno()):
                if "hello" in header:
                    greeted = True
                    if hangup:
                        hangup.sleep(0)
                        hangup.on_set = ssh.terminate
                    _send(ssh.stdin, *request)
                    if hangup:
                        pass_on = functools.partial(_send, ssh.stdin, {"cancel": True})
                        stack.enter_context(handling(signal.SIGINT, pass_on))
                elif "result" in header:
                    kind: type[T] = typing.get_type_hints(function)["return"]
                    return from_plain(kind, header["result"])
                elif "error" in header:
                    raise self._error(header["error"], header["status"])
                elif "data" in header:
                    caller.write(payload)
                else:
                    records |= {r.id: r for r in from_plain(list[RunRecord], header["records"])}
                    replay(header, observer, records.get)
            if hangup:
                hangup.sleep(0)
            with contextlib.suppress(subprocess.TimeoutExpired):
                ssh.wait(2)
            errors.seek(0)
            said = errors.read().decode(errors="replace")
            raise self._explain(NoHello(ssh.returncode, said), greeted)

    def _argv(self) -> list[str]:
        program = quote_path(f"{_PROGRAMS}/{archive.name()}")
        lines = python_finder(self.pythons, f"{program} service {quote_path(self.out)}")
        lines = [*[f"export {debug.VARIABLE}=1"] * debug.is_on(), *lines]
        # On one line, for csh. A login shell has the PATH and settings that a scheduler needs.
        script = " ".join(s if s.endswith((" do", " then")) else f"{s};" for s in lines)
        if self.transport:
            return self.transport.command(["sh", "-c", script])
        shell = 'command -v bash >/dev/null && exec bash -lc "$0"; exec sh -c "$0"'
        transport = SshTransport(self.ssh, _LEASE, lambda message: None)
        route = run_interruptibly(transport.route(self.host))
        # A forwarded agent would work only for as long as the laptop stays.
        return route.argv("exec " + shlex.join(["sh", "-c", shell, script]), "ForwardAgent=no")

    def _explain(self, silence: NoHello, greeted: bool) -> MusterError:
        name, words = self.host.name, silence.last_words
        if greeted:
            return MusterError(
                f"the connection to {name} was lost ({words}). What runs there goes on, and the "
                "same command picks it up again."
            )
        if NO_PYTHON in silence.said and self.cluster:
            return InputError(f"the image of a controller on {name} needs Python 3.10 or newer.")
        if NO_PYTHON in silence.said:
            return InputError(
                f"{name} has no Python 3.10 or newer as {', '.join(self.pythons)}. Name one with "
                "`python` under your scheduler's key, or without one `ssh: {python: PATH}`."
            )
        return MusterError(f"the controller did not start on {name}: {words}")

    def _error(self, message: str, status: int) -> MusterError:
        error = (InputError if status == 2 else MusterError)(f"on {self.host.name}: {message}")
        error.exit_status = status
        return error


def in_cluster(cluster: Cluster, image: Container | None, out: str) -> Remote | None:
    """The folder `out` in a cluster that can make a node for the controller. Its host has the
    backend's name."""
    if not (own := backends.named(cluster.backend).for_controller(cluster, image)):
        return None
    host = Host(cluster.backend, os.path.normpath(out))
    return Remote(host, host.target, cluster=dataclasses.replace(own, hosts=(host,)))


def login_for(name: str, cluster: Cluster | None = None) -> tuple[Host, Ssh]:
    """How to log in to `name`, as in me@head. The cluster's `ssh:` keys apply to it too."""
    user, _, target = name.rpartition("@")
    if not target or name.startswith("-") or target.startswith("-") or len(name.split()) != 1:
        raise InputError(f'"{name}" is not a host. Write NAME or USER@NAME.')
    known = {host.name: host for host in cluster.hosts if not host.local} if cluster else {}
    host = known.get(name) or Host(name, target.strip("[]"), user or None)
    ssh = cluster.ssh if cluster else Ssh()
    if ssh.jump and ssh.jump.rpartition("@")[2] == target:
        jumper = ssh.jump.rpartition("@")[0] or None
        ssh = dataclasses.replace(ssh, jump=None, user=jumper, port=None)
    return host, ssh


def _send(sink: IO[bytes], header: wire.Header, payload: bytes = b"") -> None:
    """Past the buffer, since a signal handler calls this too."""
    with debug.suppress(OSError):  # the end of its output tells that it has gone
        wire.write(sink.fileno(), header, payload)
