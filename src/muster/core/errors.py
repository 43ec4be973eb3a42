"""Errors that are the user's to fix. Any other exception is a bug in Muster."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator


class MusterError(Exception):
    """Something failed, and the message says what to do about it."""

    exit_status = 1


class InputError(MusterError):
    """Bad input, found before anything was started."""

    exit_status = 2

    def __init__(self, message: str, where: str = "") -> None:
        super().__init__(f"{where}: {message}" if where else message)
        self.where = where


class HostError(MusterError):
    """A host cannot be used."""

    def __init__(self, host: str, problem: str, advice: str = "", cause: str = "host-lost") -> None:
        self.account = f"{problem}. {advice}".rstrip()  # all but the host's name
        super().__init__(f"{host} {self.account}")
        self.host = host
        self.problem = problem
        self.advice = advice
        self.cause = cause


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or lists them when none is near."""
    import difflib

    known = list(choices)
    if near := difflib.get_close_matches(word.lower(), known, n=1):
        return f'Did you mean "{near[0]}"?'
    return f"Choose from: {', '.join(known)}." if known else "There are none to choose from."


def disk_error(error: OSError, folder: str) -> MusterError:
    """For a controller that cannot write in `folder`."""
    path = error.filename2 or error.filename or folder
    return MusterError(
        f"cannot go on: {error.strerror}: {path}. Finished runs are kept; mend that, and run the "
        "same command again."
    )


@contextlib.contextmanager
def disk_errors(folder: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise disk_error(error, str(folder)) from error
