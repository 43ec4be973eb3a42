"""The fabric's ports as /sys shows them, and the interfaces that the controller's traffic uses."""

import glob
import os
from typing import Any, Dict, List, Set

from muster.agent.probes.facts import HABANA
from muster.agent.runtime import native

_NET, _IFF_UP = "/sys/class/net/", 1


def states() -> List[Dict[str, Any]]:
    return _gaudi() + _infiniband()


def carriers(interfaces: List[str]) -> List[str]:
    """These interfaces and all below them, as the members of a bond are."""
    found: Set[str] = set()
    todo = list(interfaces)
    while todo:
        name = todo.pop()
        if name not in found:
            found.add(name)
            todo += [at.rpartition("/lower_")[2] for at in glob.glob(_NET + name + "/lower_*")]
    return sorted(found)


def client() -> str:
    """The address that the SSH connection comes from."""
    return native.ssh_connection()[0]


def _gaudi() -> List[Dict[str, Any]]:
    cards = {
        os.path.realpath(folder + "/device"): os.path.basename(folder)
        for folder in glob.glob("/sys/class/accel/accel[0-9]*")
        if native.read(folder + "/device/vendor") == HABANA
    }
    ports = []
    for device, card in cards.items():
        status = native.read(device + "/status")
        if status and status.lower() != "operational":
            ports.append(_port("gaudi", card, "", False, "the card is " + status.lower()))
    for folder in glob.glob(_NET + "*"):
        device = os.path.realpath(folder + "/device")
        driver = os.path.basename(os.path.realpath(device + "/driver"))
        if native.read(device + "/vendor") == HABANA or driver.startswith("habanalabs"):
            card = cards.get(device) or cards.get(os.path.dirname(device), "")
            enabled = int(native.read(folder + "/flags") or "0", 16) & _IFF_UP
            up = native.read(folder + "/operstate") == "up"
            state = "up" if up else "no link" if enabled else "switched off"
            number = native.read(folder + "/dev_port")
            port = _port("gaudi", card or os.path.basename(device), number, up, state)
            ports.append(dict(port, interface=os.path.basename(folder), enabled=bool(enabled)))
    return ports


def _infiniband() -> List[Dict[str, Any]]:
    ports = []
    for folder in glob.glob("/sys/class/infiniband/*/ports/*"):
        adapter = os.path.dirname(os.path.dirname(folder))
        if native.read(adapter + "/device/vendor") == HABANA:
            continue  # the same ports again, as habanalabs_ib shows them
        # As in "4: ACTIVE" and "2: Polling".
        state, physical = (
            native.read(folder + name).rpartition(": ")[2].lower()
            for name in ("/state", "/phys_state")
        )
        up = state == "active"
        kind = "roce" if native.read(folder + "/link_layer") == "Ethernet" else "infiniband"
        detail = native.read(folder + "/rate") if up else physical
        text = f"{state or 'unknown'}, {detail}".rstrip(", ")
        ports.append(_port(kind, os.path.basename(adapter), os.path.basename(folder), up, text))
    return ports


def _port(kind: str, device: str, port: str, up: bool, state: str) -> Dict[str, Any]:
    return {"kind": kind, "device": device, "port": port, "up": up, "state": state}
