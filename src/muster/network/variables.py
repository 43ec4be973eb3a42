"""The variables that point the collective libraries at the chosen network."""

from __future__ import annotations

from muster.core.cluster import Network
from muster.fleet.node import Facts


def network_variables(interface: str | None, facts: Facts, network: Network) -> dict[str, str]:
    variables = {}
    if interface:
        # NCCL matches by prefix unless told otherwise, so eth1 would also select eth10.
        names = {entry.interface for entry in facts.addresses}
        ambiguous = any(name.startswith(interface) and name != interface for name in names)
        variables["GLOO_SOCKET_IFNAME"] = interface
        variables["NCCL_SOCKET_IFNAME"] = f"={interface}" if ambiguous else interface
        if facts.vendor == "gaudi":
            variables["HCCL_SOCKET_IFNAME"] = interface
    if network.hcas:
        variables["NCCL_IB_HCA"] = "=" + ",".join(network.hcas)
    return variables
