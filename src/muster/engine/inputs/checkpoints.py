"""Checkpoints that a job saved beside its code, and not in its run's folder.

A run that starts again gets an empty folder, but may still find these. A file's time of access
tells if it did.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from muster.core import debug

_CHECKPOINT = re.compile(r"(?i)ckpt|checkpoint|\.(pth?|safetensors)$")
_MOST = 100


def among(names: Iterable[str]) -> list[str]:
    return sorted(filter(_CHECKPOINT.search, names))[-_MOST:]


class Watch:
    """Most file systems note only the first reading after a change, so each time of access is set
    back to that change. The files are held open, since the job may replace them."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self._held: dict[str, tuple[int, int]] = {}
        for path in paths:
            with debug.suppress(OSError):
                written = os.stat(path).st_mtime_ns
                os.utime(path, ns=(written, written))
                self._held[path] = os.open(path, os.O_RDONLY), written

    def end(self) -> list[str]:
        """The paths of those that were read."""
        read = []
        while self._held:
            path, (descriptor, before) = self._held.popitem()
            with debug.suppress(OSError):
                now = os.fstat(descriptor)
                # A job may also read back what it has written over the old content.
                old = now.st_mtime_ns == before or now.st_atime_ns <= now.st_mtime_ns
                read += [path] * (now.st_atime_ns > before and old)
            os.close(descriptor)
        return sorted(read)
