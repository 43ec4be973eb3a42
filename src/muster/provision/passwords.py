"""A password that is asked for once, when it is first needed, and then tried with care."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

Ask = Callable[[str], Awaitable[str | None]]  # given a prompt; None when nobody can be asked

_REFUSALS = 2  # a third often locks the account
HOW_TO_GIVE = "Run this in a terminal, or put the password in $MUSTER_PASSWORD."


class NoPassword(Exception):
    """None was given."""


class WrongPassword(Exception):
    """The text completes a sentence that begins with the host's name."""


class Password:
    def __init__(self, ask: Ask, hint: Password | None = None) -> None:
        """Where `hint` has worked, its value is tried before anyone is asked."""
        self._ask = ask
        self._hint = hint
        self._asked = False
        self._value: str | None = None
        self._proven = False
        self._refusals = 0
        self._turn = asyncio.Lock()

    async def use(self, prompt: str, accepts: Callable[[str], Awaitable[bool]]) -> str:
        """The password, once `accepts` has returned true for it on one more host.

        Hosts try it one at a time until one accepts, so that a typing mistake is not repeated on
        every host of a cluster that counts failures in one place.
        """
        async with self._turn:
            if not self._proven:
                return await self._prove(prompt, accepts)
        assert self._value is not None
        if not await accepts(self._value):
            raise WrongPassword("refused the password that other hosts accepted")
        return self._value

    async def _prove(self, prompt: str, accepts: Callable[[str], Awaitable[bool]]) -> str:
        hint, self._hint = self._hint, None
        if hint and hint._proven and hint._value is not None and await accepts(hint._value):
            self._value, self._proven = hint._value, True
            return self._value
        if not self._asked:
            self._asked = True
            self._value = await self._ask(prompt)
        if self._value is None:
            raise NoPassword
        if self._refusals >= _REFUSALS:
            raise WrongPassword("was not given the password, which other hosts refused")
        if not await accepts(self._value):
            self._refusals += 1
            raise WrongPassword("refused the password")
        self._proven = True
        return self._value
