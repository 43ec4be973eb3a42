"""A real cluster on one machine: hosts with their own sshd, each in its own namespaces."""

from lab.cluster import Lab, why_no_lab
from lab.machine import HOME, USER, Machine

__all__ = ["HOME", "USER", "Lab", "Machine", "why_no_lab"]
