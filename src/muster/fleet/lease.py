"""The times that follow from `host_timeout`."""

from __future__ import annotations

from dataclasses import dataclass

_LEAST_GRACE, _MOST_GRACE = 3.0, 30.0
# For all nodes together. More would leave the controller of a large job little time for the job.
_RENEWALS_A_SECOND = 512


@dataclass(frozen=True)
class Lease:
    """An age counts from the node's message that the agent's lease counts from. That was sent up
    to two renewals before a break began."""

    timeout: float = 0.0
    login: float = 0.0  # how long the node took to greet us
    nodes: int = 1  # that the controller may have

    @property
    def interval(self) -> float:
        return min(max(2.0, self.nodes / _RENEWALS_A_SECOND), self.timeout / 8)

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
