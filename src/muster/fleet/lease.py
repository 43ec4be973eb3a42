"""The times that follow from `host_timeout`."""

from __future__ import annotations

from dataclasses import dataclass

_LEAST_GRACE, _MOST_GRACE = 3.0, 30.0


@dataclass(frozen=True)
class Lease:
    """An age counts from the node's message that the agent's lease counts from. That was sent up
    to two renewals before a break began."""

    timeout: float = 0.0
    login: float = 0.0  # how long the node took to greet us

    @property
    def interval(self) -> float:
        return min(2.0, self.timeout / 8)

    @property
    def knocks(self) -> list[float]:
        """The ages at which to try a new login. By the last, a shorter break must be over."""
        return [2 * self.interval + share * self.timeout for share in (0.5, 0.75, 1)]

    @property
    def grace(self) -> float:
        """What one such login may take."""
        return min(_MOST_GRACE, max(_LEAST_GRACE, self.timeout / 6, 3 * self.login))

    @property
    def allowance(self) -> float:
        """The age at which the agent ends its ranks."""
        return self.knocks[-1] + self.grace
