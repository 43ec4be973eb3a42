"""The debug log, which is Python's logger "muster". No secret may reach it.

So log no command line, no variable's value and no argument of a call. As a second guard, each line
is masked before any handler sees it.
"""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Mapping
from types import TracebackType
from typing import TYPE_CHECKING

from muster.core.errors import MusterError

if TYPE_CHECKING:
    from muster.core.mask import Mask

log = logging.getLogger("muster")
VARIABLE = "MUSTER_DEBUG"  # tells a controller in another process to keep a log too

_secrets: set[tuple[str, str]] = set()


class suppress:
    """As contextlib.suppress, but the error leaves a trace in the debug log."""

    def __init__(self, *kinds: type[BaseException]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> bool:
        if error is None or not isinstance(error, self._kinds):
            return False
        trace(error)
        return True


def is_on() -> bool:
    return log.isEnabledFor(logging.DEBUG)


def trace(error: BaseException, what: str = "ignored") -> None:
    """Only messages that are written for users are logged. Any other may quote a secret."""
    if not is_on():
        return
    said = f": {error}" if isinstance(error, MusterError | OSError) else ""
    places, frame = [], error.__traceback__
    while frame:
        file = frame.tb_frame.f_code.co_filename.rpartition("/muster/")[2]
        places.append(f"{file}:{frame.tb_lineno}")
        frame = frame.tb_next
    log.debug("%s %s%s (at %s)", what, type(error).__name__, said, " > ".join(places))


def hide(secrets: Mapping[str, str]) -> None:
    """Mask these too, from here on."""
    _secrets.update(secrets.items())


def write_to(path: str | os.PathLike[str]) -> None:
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)


@functools.lru_cache(maxsize=1)
def _mask(secrets: frozenset[tuple[str, str]]) -> Mask:
    from muster.core.mask import Mask

    # A name may have had several values, and a number before it does not change its meaning.
    return Mask.of_job({f"{n}_{name}": value for n, (name, value) in enumerate(secrets)})


def _masked(record: logging.LogRecord) -> bool:
    record.msg, record.args = _mask(frozenset(_secrets)).show(record.getMessage()), ()
    return True


log.addFilter(_masked)
