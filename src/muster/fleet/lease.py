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
    def first_try(self) -> float:
        """The age at which a silent connection is to be replaced."""
        return 2 * self.interval + self.timeout / 2

    @property
    def last_try(self) -> float:
        """The age of the last new login. By then, a break shorter than the timeout is over."""
        return 2 * self.interval + self.timeout

    @property
    def grace(self) -> float:
        """What one such login may take."""
        return min(_MOST_GRACE, max(_LEAST_GRACE, self.timeout / 6, 3 * self.login))

    @property
    def allowance(self) -> float:
        """The age at which the agent ends its ranks."""
        return self.last_try + self.grace
