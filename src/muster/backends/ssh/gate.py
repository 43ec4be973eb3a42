"""How many logins may be under way at one jump host.

sshd drops connections once too many have yet to authenticate (MaxStartups), and does not say what
its limit is. So a drop halves the number, and successes let it creep up again.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator

from muster.backends.ssh.errors import was_dropped
from muster.fleet.transport import NoHello

_MOST = 64
# By now the jump host has let it in, and it is the host behind that is slow. It stops counting.
_HOLD = 4.0


class Gate:
    def __init__(self) -> None:
        self.limit = float(_MOST)
        self._inside: set[object] = set()
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._round = 0  # drops of logins that began under one limit halve it only once

    @contextlib.asynccontextmanager
    async def passage(self) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()
        turn: asyncio.Future[None] = loop.create_future()
        self._waiting.append(turn)
        self._admit()
        try:
            await turn
        except asyncio.CancelledError:
            self._leave(turn)
            raise
        began, timer = self._round, loop.call_later(_HOLD, self._leave, turn)
        try:
            yield
            self.limit = min(_MOST, self.limit + 0.5 / self.limit)
        except NoHello as failure:
            if was_dropped(failure) and began == self._round:
                self._round += 1
                self.limit = max(1, min(self.limit, len(self._inside)) // 2)
            raise
        finally:
            timer.cancel()
            self._leave(turn)

    def _leave(self, turn: object) -> None:
        self._inside.discard(turn)
        self._admit()

    def _admit(self) -> None:
        while self._waiting and len(self._inside) < int(self.limit):
            if not (turn := self._waiting.popleft()).cancelled():
                self._inside.add(turn)
                turn.set_result(None)
