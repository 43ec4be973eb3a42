"""What every command wants to know about a node. All of it comes from /proc and /sys, at once."""

import glob
import os
import re
import sys
from typing import Any, Dict, List, Tuple

from . import native, net

# What each vendor's runtime reads to narrow the devices that a process sees.
VISIBLE_DEVICES = {
    "nvidia": ("CUDA_VISIBLE_DEVICES",),
    "amd": ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
    "gaudi": ("HABANA_VISIBLE_MODULES",),
}
_HABANA_PCI_VENDOR = "0x1da3"


def gather() -> Dict[str, Any]:
    vendor, devices = accelerators()
    system = re.search(r'^PRETTY_NAME="?([^"\n]*)', native.read("/etc/os-release"), re.M)
    driver = {"nvidia": "nvidia", "amd": "amdgpu", "gaudi": "habanalabs"}.get(vendor)
    connection = os.environ.get("SSH_CONNECTION", "").split()
    return {
        "hostname": os.uname().nodename,
        "home": native.cooked(native.path("~")),
        "system": system.group(1) if system else sys.platform,
        "kernel": os.uname().release,
        "python": sys.version.split()[0],
        "vendor": vendor,
        "accelerators": len(devices),
        "driver": native.read(f"/sys/module/{driver}/version") if driver else "",
        "addresses": net.addresses(),
        "ssh_address": connection[2] if len(connection) == 4 else "",
        "bash": any(os.access(folder + "/bash", os.X_OK) for folder in os.get_exec_path()),
    }


def accelerators(root: str = "") -> Tuple[str, List[str]]:
    """The vendor, and the devices that a job would see, as its VISIBLE_DEVICES would name them."""
    counts = {
        "nvidia": len(glob.glob(root + "/dev/nvidia[0-9]*")),
        "amd": sum(
            bool(re.search(r"^simd_count [1-9]", native.read(name), re.M))
            for name in glob.glob(root + "/sys/class/kfd/kfd/topology/nodes/*/properties")
        ),
        "gaudi": sum(
            native.read(name) == _HABANA_PCI_VENDOR
            for name in glob.glob(root + "/sys/class/accel/accel[0-9]*/device/vendor")
        ),
    }
    for vendor, count in counts.items():
        if count:
            for variable in VISIBLE_DEVICES[vendor]:
                if variable in os.environ:
                    return vendor, listed_devices(os.environ[variable])
            return vendor, [str(index) for index in range(count)]
    return "", []


def listed_devices(value: str) -> List[str]:
    """The devices in a VISIBLE_DEVICES value. The list ends at the first that is not valid."""
    devices = []
    for device in value.split(","):
        if not re.match(r"\d|GPU-|MIG-", device.strip()):
            break
        devices.append(device.strip())
    return devices
