"""What the repeats of a run say about a figure."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

_Z = 1.959964  # the normal distribution's 97.5% point
_FEW = (12.7062, 4.3027, 3.1824, 2.7764)  # Student's t, where the series below is not yet close


@dataclass(frozen=True)
class Estimate:
    mean: float
    count: int
    error: float = 0.0  # the standard error of the mean

    @property
    def interval(self) -> float | None:
        """Half the width of the mean's 95% confidence interval. One value gives none."""
        return t_value(self.count - 1) * self.error if self.count > 1 else None


def estimate(values: Sequence[float]) -> Estimate:
    size = len(values)
    if not math.isfinite(sum(values)):
        return Estimate(sum(values), 1)
    mean = values[0] if len(set(values)) == 1 else float(f"{math.fsum(values) / size:.15g}")
    spread = math.hypot(*(value - mean for value in values))
    return Estimate(mean, size, spread / math.sqrt(size * (size - 1)) if size > 1 else 0.0)


def t_value(freedom: int) -> float:
    """The 97.5% point of Student's t, by its Cornish-Fisher series, to about four digits."""
    if freedom <= len(_FEW):
        return _FEW[freedom - 1]
    terms = (
        _Z,
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
        (79 * _Z**9 + 776 * _Z**7 + 1482 * _Z**5 - 1920 * _Z**3 - 945 * _Z) / 92160,
    )
    return float(sum(term / freedom**power for power, term in enumerate(terms)))


def within_noise(one: Estimate, other: Estimate) -> bool:
    """Whether Welch's test at 95% cannot tell two means apart. A lone value counts as exact."""
    error = math.hypot(one.error, other.error)
    if not 0 < error < math.inf or one.mean == other.mean:
        return False
    shares = sum((e.error / error) ** 4 / (e.count - 1) for e in (one, other) if e.count > 1)
    return abs(one.mean - other.mean) <= t_value(max(1, int(1 / shares + 1e-9))) * error
