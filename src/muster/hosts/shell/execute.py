"""Running the command on every host."""

from __future__ import annotations

import asyncio
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from muster.backends.ssh.transport import CONNECT_TIMEOUT, Route, SshTransport
from muster.core.cluster import Host
from muster.core.errors import HostError
from muster.fleet.fleet import LOGINS_AT_ONCE, Fleet
from muster.fleet.pipes import Piped
from muster.fleet.program import Program
from muster.fleet.transport import NoHello
from muster.hosts.passwords import HOW_TO_GIVE, Ask, NoPassword, Password, WrongPassword
from muster.hosts.root import NoRoot, is_wrong_password
from muster.hosts.shell.script import Script
from muster.hosts.shell.session import SILENCE, Ending, Session, Start, WantsPassword

_START_TIMEOUT = 60


@dataclass(frozen=True)
class Request:
    command: str
    timeout: float | None = None
    sudo: bool = False
    fanout: int = 256


class Viewer(Protocol):
    def output(self, host: str, stream: int, data: bytes) -> None: ...

    def ended(self, host: str, ending: Ending) -> None: ...


class Execution:
    def __init__(
        self, fleet: Fleet, request: Request, viewer: Viewer, ask: Ask, note: Callable[[str], None]
    ) -> None:
        self._fleet = fleet
        self._request = request
        self._viewer = viewer
        self._password = Password(ask)
        self._ssh = SshTransport(fleet.cluster.ssh, SILENCE, note)
        self._running = asyncio.Semaphore(request.fanout)
        self._logins = asyncio.Semaphore(LOGINS_AT_ONCE)

    async def on_all_hosts(self) -> None:
        tasks = [asyncio.ensure_future(self._on(host)) for host in self._fleet.cluster.hosts]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
        finally:
            # Each is waited for, so that the commands have ended by the time that we exit.
            for task in tasks:
                task.cancel()
            results = await asyncio.gather(*tasks, return_exceptions=True)
        for result in results:
            if isinstance(result, Exception):
                raise result

    def _by_ssh(self, host: Host) -> bool:
        return not (host.local or self._fleet.cluster.allocation)

    async def _on(self, host: Host) -> None:
        async with self._running:
            try:
                session = await self._ready(host)
            except HostError as error:
                reason = f"{error.problem}. {error.advice}".rstrip()
                ending = Ending(error=reason, reached=isinstance(error, NoRoot))
            else:
                ending = await session.run(self._request.timeout, ping=self._by_ssh(host))
                if session.silent:
                    await self._ssh.retire(host)
        self._viewer.ended(host.name, ending)

    async def _ready(self, host: Host) -> Session:
        try:
            return await self._begin(host, None)
        except WantsPassword:
            sessions = []

        async def accepts(password: str) -> bool:
            try:
                sessions.append(await self._begin(host, password))
            except WantsPassword as refusal:
                if not is_wrong_password(refusal.said):
                    problem = f"refused sudo: {NoHello(1, refusal.said).last_words}"
                    raise NoRoot(host.name, problem) from None
            return bool(sessions)

        try:
            await self._password.use(f"sudo password for {host.name}: ", accepts)
        except NoPassword:
            raise NoRoot(host.name, "wants a password for sudo", HOW_TO_GIVE) from None
        except WrongPassword as wrong:
            raise NoRoot(host.name, f"has a sudo that {wrong}") from None
        return sessions[0]

    async def _begin(self, host: Host, password: str | None) -> Session:
        request = self._request

        async def begin(start: Start, deadline: float) -> Session:
            script = Script(request.command, host.name, request.sudo, password)
            session = Session(script, functools.partial(self._viewer.output, host.name))
            try:
                return await session.begin(start, deadline)
            except NoHello as failure:
                if failure.status in (None, 255) and self._by_ssh(host):
                    raise
                if request.sudo and "sudo" in failure.said:
                    raise NoRoot(host.name, f"refused sudo: {failure.last_words}") from None
                advice = "Check that its login scripts neither exit nor read standard input."
                problem = f"could not start a shell: {failure.last_words}"
                raise HostError(host.name, problem, advice) from None

        async def by_ssh(route: Route, deadline: float) -> Session:
            session = await begin(_piped(route.argv("exec sh")), deadline)
            self._ssh.note_first_contact(host, session.noise)
            return session

        async with self._logins:
            if host.local:
                return await begin(_piped(["sh"]), _START_TIMEOUT)
            if not self._by_ssh(host):
                node = await self._fleet.connect(host)
                shell = functools.partial(
                    Program, node, ["/bin/sh"], folders=(os.getcwd(), "~", "/")
                )
                return await begin(shell, _START_TIMEOUT)
            # A short timeout is meant for the command; many logins at once can take longer.
            limit = request.timeout and max(request.timeout, CONNECT_TIMEOUT + 1)
            try:
                return await asyncio.wait_for(self._ssh.log_in(host, by_ssh), limit)
            except asyncio.TimeoutError:
                raise HostError(host.name, "did not answer in time") from None


def _piped(argv: list[str]) -> Start:
    return lambda on_output, on_errors: Piped(argv, on_output, on_errors=on_errors)
