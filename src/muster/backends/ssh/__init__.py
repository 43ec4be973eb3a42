"""Hosts that are reached with the system's OpenSSH.

It takes the hosts that the user lists, and so has no key that chooses it. The keys under `ssh:`
belong to every cluster, since they also lead to a login node or to a remote controller.
"""

from __future__ import annotations

from muster.backends.base import Backend, Note, Transport
from muster.core.cluster import Cluster


class SshBackend(Backend):
    def transport(self, cluster: Cluster, lease: float, note: Note) -> Transport:
        from muster.backends.ssh.transport import SshTransport

        return SshTransport(cluster.ssh, lease, note)


BACKEND = SshBackend()
