"""One run of the script on one host."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from muster.core.durations import format_duration
from muster.fleet.node import Link
from muster.fleet.transport import NoHello
from muster.hosts.shell import script
from muster.hosts.shell.script import Script, Unmarker

STDOUT, STDERR = 0, 1
Sink = Callable[[bytes], None]
Start = Callable[[Sink, Sink], Link]  # starts `sh`, given where its two streams go

_PING_EVERY = 3.0
SILENCE = 30.0
_KILL_TIMEOUT = 3.0


@dataclass(frozen=True)
class Ending:
    exit: int | None = None  # 128 + N after signal N, as a shell has it
    error: str | None = None  # why there is no exit status; it follows the host's name
    reached: bool = True


class WantsPassword(Exception):
    """sudo has had none, or a wrong one. `said` is its answer."""

    def __init__(self, said: str) -> None:
        self.said = said


class Session:
    def __init__(self, text: Script, on_output: Callable[[int, bytes], None]) -> None:
        self.silent = False
        self.noise = b""  # what came before the script began: ssh's words, and the login's
        self._script = text
        self._on_output = on_output
        self._streams = [Unmarker(text.token), Unmarker(text.token)]
        self._marks: list[dict[str, int]] = [{}, {}]
        self._silence = 0.0
        self._closed = False
        self._news = asyncio.Event()

    async def begin(self, start: Start, deadline: float) -> Session:
        """Wait until the script is ready to run the command. Raises NoHello or WantsPassword."""
        self._link = start(lambda data: self._hear(STDOUT, data), lambda d: self._hear(STDERR, d))
        self._link.write(self._script.text)
        try:
            answered = await self._until(lambda: bool(self._marks[STDOUT]), deadline)
        except asyncio.CancelledError:
            await self._link.finish(0)
            raise
        if script.BEGIN in self._marks[STDOUT]:
            return self
        status = await self._link.finish(2 if answered else 0)
        said = self.noise.decode(errors="replace")
        if script.WANTS_PASSWORD in self._marks[STDOUT]:
            raise WantsPassword(said)
        raise NoHello(status if answered else None, said)

    async def run(self, timeout: float | None, ping: bool) -> Ending:
        """Let the command go, and see it to its end. Cancelling this ends it on the host."""
        self._link.write(script.GO)
        pinger = asyncio.ensure_future(self._ping()) if ping else None
        try:
            in_time = await self._until(lambda: all(script.END in m for m in self._marks), timeout)
        finally:
            if pinger:
                pinger.cancel()
            await self._link.finish(0 if self.silent else _KILL_TIMEOUT)
        if timeout and not in_time:
            return Ending(error=f"timed out after {format_duration(timeout)}")
        if (status := self._marks[STDOUT].get(script.STATUS)) is not None:
            return Ending(status)
        if self.silent:
            return Ending(error=f"was lost: it was silent for {format_duration(SILENCE)}")
        return Ending(error="was lost: its connection closed before the command ended")

    async def _until(self, condition: Callable[[], bool], seconds: float | None) -> bool:
        """False if the time ran out before either the condition held or the link closed."""

        async def watch() -> None:
            while not (condition() or self._closed):
                await self._news.wait()
                self._news.clear()

        try:
            await asyncio.wait_for(watch(), seconds)
        except asyncio.TimeoutError:
            return False
        return True

    async def _ping(self) -> None:
        # Counted in pings and not by the clock, so that waiting for a pager blames no host.
        while self._silence < SILENCE:
            await asyncio.sleep(_PING_EVERY)
            self._silence += _PING_EVERY
            self._link.write(script.PING)
        self.silent = self._closed = True
        self._news.set()

    def _hear(self, stream: int, data: bytes) -> None:
        self._silence = 0
        marks = self._marks[stream]
        if not data:
            self._closed = True
            self._news.set()
        for piece in self._streams[stream].feed(data):
            if isinstance(piece, tuple):
                marks[piece[0]] = piece[1]
                self._news.set()
            elif script.BEGIN not in marks:
                self.noise = (self.noise + piece)[-8000:]
            elif script.END not in marks:
                self._on_output(stream, piece)
