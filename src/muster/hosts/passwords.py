"""A password that is asked for once, when it is first needed, and then tried with care."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

from muster.core import debug

Ask = Callable[[str], Awaitable[str | None]]  # given a prompt; None when nobody can be asked

_REFUSALS = 2  # a third often locks the account
_STALLED = 5.0  # a refusal takes up to 3 s
HOW_TO_GIVE = "Run this in a terminal, or put the password in $MUSTER_PASSWORD."


class NoPassword(Exception):
    """None was given."""


class WrongPassword(Exception):
    """The text completes a sentence that begins with the host's name."""


class Password:
    def __init__(self, ask: Ask, hint: Password | None = None) -> None:
        """Where `hint` has worked, its value is tried before anyone is asked."""
        self._ask = ask
        self.hint = hint
        self._hint_refused = False
        self._asked = False
        self._value: str | None = None
        self._proven = False
        self._refusals = 0
        self._trials: set[asyncio.Future[None]] = set()
        self._turn = asyncio.Lock()

    async def use(self, prompt: str, accepts: Callable[[str], Awaitable[bool]]) -> str:
        """The password, once `accepts` has returned true for it on one more host.

        Hosts try it one at a time until one accepts, so that a typing mistake is not repeated on
        every host of a cluster that counts failures in one place.
        """
        while True:
            async with self._turn:
                await self._await_trials()
                if self._proven:
                    break
                hinted = self._hinted()
                value = hinted if hinted is not None else await self._given(prompt)
                trial = asyncio.get_running_loop().create_future()
                self._trials.add(trial)
            try:
                accepted = await accepts(value)
            finally:
                self._trials.remove(trial)
                trial.set_result(None)
            if accepted:
                if not self._proven:
                    self._value, self._proven = value, True
                return value
            if hinted is None:
                self._refusals += 1
                raise WrongPassword("refused the password")
            self._hint_refused = True
        assert self._value is not None
        if not await accepts(self._value):
            raise WrongPassword("refused the password that other hosts accepted")
        return self._value

    async def _await_trials(self) -> None:
        """A host that stalls over the password counts as a refusal, and the next one tries."""
        while self._trials and not self._proven:
            room = self._refusals + len(self._trials) < _REFUSALS
            ended, _ = await asyncio.wait(
                self._trials, timeout=_STALLED if room else None, return_when="FIRST_COMPLETED"
            )
            if not ended:
                return

    def _hinted(self) -> str | None:
        usable = self.hint and self.hint._proven and not (self._asked or self._hint_refused)
        return self.hint._value if self.hint and usable else None

    async def _given(self, prompt: str) -> str:
        if not self._asked:
            self._asked = True
            self._value = await self._ask(prompt)
            debug.hide({"PASSWORD": self._value or ""})
        if self._value is None:
            raise NoPassword
        if self._refusals >= _REFUSALS:
            raise WrongPassword("was not given the password, which other hosts refused")
        return self._value
