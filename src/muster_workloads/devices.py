"""Accelerators: the dense 16-bit peak and the memory of what one rank drives.

`muster plan` reads this table too, so it must not import torch.
"""

from __future__ import annotations

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Device:
    name: str
    peak_tflops: float | None = None
    memory_gib: float | None = None
    bf16: bool = True


# A name's first part is the family. A family's usual member comes first.
DEVICES = (
    Device("V100", 125, 32, bf16=False),
    Device("V100-16GB", 125, 16, bf16=False),
    Device("V100-PCIe", 112, 32, bf16=False),
    Device("V100-PCIe-16GB", 112, 16, bf16=False),
    Device("A100", 312, 80),
    Device("A100-40GB", 312, 40),
    Device("A800", 312, 80),
    Device("H100", 989, 80),
    Device("H100-PCIe", 756, 80),
    Device("H100-NVL", 835, 94),
    Device("H200", 989, 141),
    Device("H200-NVL", 835, 141),
    Device("B200", 2250, 180),
    Device("GB200", 2500, 186),
    Device("MI250X", 191.5, 64),  # one of the card's two devices
    Device("MI300X", 1307, 192),
    Device("Gaudi2", 432, 96),
    Device("Gaudi3", 1677, 128),
)


def find_device(name: str) -> Device | None:
    """By our name or the vendor's, such as `NVIDIA A100-SXM4-40GB`. The closest match wins."""
    joined = re.sub(r"(?<=gaudi)[ -]+|(?<=\d) (?=gb)", "", name.lower())
    words = {re.sub(r"^(\d\d)g?$", r"\1gb", word) for word in re.findall(r"[a-z0-9]+", joined)}
    matches = [device for device in DEVICES if words >= set(device.name.lower().split("-"))]
    return max(matches, key=lambda device: device.name.count("-"), default=None)
