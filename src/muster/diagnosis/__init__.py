"""Which rank failed first, and why. No clock of any node is trusted."""

from muster.diagnosis.ranks import diagnose, host_failure, is_echo

__all__ = ["diagnose", "host_failure", "is_echo"]
