"""Keeping the garbage collector off the modules, for Muster's own programs and not for its API."""

from __future__ import annotations

import atexit
import gc

_NEW_OBJECTS = 10_000  # between two collections; Python's own choice is 700


def collect_less() -> None:
    """It would walk all that is imported again and again, and once more at exit. That is a sixth
    of a short command's time."""
    gc.set_threshold(_NEW_OBJECTS)
    atexit.register(gc.freeze)
