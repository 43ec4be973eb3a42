"""Many values, reduced to one figure as they stream past."""

from __future__ import annotations

import math
import statistics
from array import array

from muster.core.measures import Reduce

_KEPT = 200_000  # beyond this many values, the median is that of an even sample


class Series:
    """With `skip` left open, a median or a mean leaves out the warm-up: the first tenth of the
    values, at least 1 and at most 10, as long as one remains."""

    def __init__(self, reduce: Reduce, skip: int | None = None) -> None:
        self._reduce = reduce
        self._skip = skip or 0
        self._warm_up = skip is None and reduce in ("median", "mean")
        self._head: list[float] = []
        self._sample = array("d")
        self._stride = 1
        self._count = 0
        self._value = 0.0
        self._nan = False

    def add(self, value: float) -> None:
        if self._skip:
            self._skip -= 1
        elif self._warm_up:
            self._head.append(value)
            if len(self._head) == 100:
                self._end_warm_up()
        else:
            self._take(value)

    def result(self) -> float | None:
        if self._warm_up:
            self._end_warm_up()
        if not self._count:
            return None
        if self._nan and self._reduce not in ("first", "last"):
            return math.nan  # min, max and median would pass over it in silence
        if self._reduce == "median":
            return statistics.median(self._sample)
        return self._value / self._count if self._reduce == "mean" else self._value

    def _end_warm_up(self) -> None:
        self._warm_up = False
        for value in self._head[min(len(self._head) - 1, max(1, len(self._head) // 10)) :]:
            self._take(value)

    def _take(self, value: float) -> None:
        self._nan |= math.isnan(value)
        if self._reduce == "median":
            if self._count % self._stride == 0:
                self._sample.append(value)
                if len(self._sample) == _KEPT:
                    self._sample, self._stride = self._sample[::2], self._stride * 2
        elif self._reduce == "last" or not self._count:
            self._value = value
        elif self._reduce in ("sum", "mean"):
            self._value += value
        elif self._reduce != "first":
            self._value = (min if self._reduce == "min" else max)(self._value, value)
        self._count += 1
