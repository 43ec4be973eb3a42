"""Running shell text as root on a node: directly, or through sudo with or without a password."""

from __future__ import annotations

import os
import re

from muster.agent.runtime.commands import NOT_FOUND
from muster.core.durations import format_duration
from muster.core.errors import HostError
from muster.fleet.node import Node
from muster.hosts.passwords import HOW_TO_GIVE, NoPassword, Password, WrongPassword

_TIMEOUT = 60.0
_ENGLISH = {"LC_ALL": "C"}
_WITH_PASSWORD = ("sudo", "-S", "-k", "-p", "")
ADMIN_PATH = "PATH=$PATH:/usr/local/sbin:/usr/sbin:/sbin"  # an ordinary login often lacks these
_PRELUDE = f"exec </dev/null; {ADMIN_PATH}; umask 022\n"


class NoRoot(HostError):
    """This user cannot become root there."""


def is_wrong_password(sudo_said: str) -> bool:
    return bool(re.search("incorrect|try again|Authentication failed", sudo_said))


class Root:
    def __init__(self, password: Password) -> None:
        self._password = password
        self._ways: dict[str, tuple[tuple[str, ...], bytes] | HostError] = {}

    async def run(
        self, node: Node, script: str, timeout: float = _TIMEOUT, lasting: bool = False
    ) -> str:
        """What `script` prints, under `sh -e`. Raises NoRoot, and HostError if it fails."""
        if node.name not in self._ways:
            try:
                self._ways[node.name] = await self._find_way(node)
            except HostError as error:
                self._ways[node.name] = error
        if isinstance(way := self._ways[node.name], HostError):
            raise way
        argv = [*way[0], "sh", "-ec", _PRELUDE + script]
        ran = await node.run(argv, timeout, _ENGLISH, "/", way[1], lasting)
        if ran.status is None:
            raise HostError(node.name, f"did not finish in {format_duration(timeout)}")
        if ran.status:
            raise HostError(node.name, f"says: {ran.last_words}")
        return ran.out

    async def _find_way(self, node: Node) -> tuple[tuple[str, ...], bytes]:
        if (await node.run(["id", "-u"], _TIMEOUT)).out.strip() == "0":
            return (), b""
        trial = await node.run(["sudo", "-n", "true"], _TIMEOUT, _ENGLISH)
        if trial.status == 0:
            return ("sudo", "-n"), b""
        if trial.status == NOT_FOUND:
            raise NoRoot(node.name, "has no sudo")
        if not re.search("(password|authentication) is required", trial.errors):
            raise NoRoot(node.name, f"refused sudo: {trial.last_words}")

        async def accepts(password: str) -> bool:
            line = os.fsencode(password + "\n")
            ran = await node.run([*_WITH_PASSWORD, "true"], _TIMEOUT, _ENGLISH, data=line)
            if ran.status != 0 and not is_wrong_password(ran.errors):
                raise NoRoot(node.name, f"refused sudo: {ran.last_words}")
            return ran.status == 0

        try:
            password = await self._password.use(f"sudo password for {node.name}: ", accepts)
        except NoPassword:
            raise NoRoot(node.name, "wants a password for sudo", HOW_TO_GIVE) from None
        except WrongPassword as wrong:
            raise HostError(node.name, f"has a sudo that {wrong}") from None
        return _WITH_PASSWORD, os.fsencode(password + "\n")
