"""Accelerators: the published figures of what one rank drives.

`muster plan` reads this table too, so it must not import torch.
"""

from __future__ import annotations

import dataclasses
import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Device:
    """A figure is None where it is not published, or depends on more than the name tells."""

    name: str
    peak_tflops: float | None = None  # dense, in 16 bits, summed in 32
    memory_gib: float | None = None
    memory_gb_s: float | None = None
    link_gb_s: float | None = None  # all NVLink or XGMI links together, in one direction
    pcie_gb_s: float | None = None  # to the host, in one direction
    source: str | None = None
    bf16: bool = True


_GEN3, _GEN4, _GEN5 = 16, 32, 64  # 16 lanes

# A name's first part is the family. A family's usual member comes first.
# A PCIe card has no link rate, since its bridge is optional. Grace is not reached by PCIe.
DEVICES = (
    Device("V100", 125, 32, 900, 150, _GEN3, "NVIDIA's V100 data sheet", bf16=False),
    Device("V100-16GB", 125, 16, 900, 150, _GEN3, "NVIDIA's V100 data sheet", bf16=False),
    Device("V100-PCIe", 112, 32, 900, None, _GEN3, "NVIDIA's V100 data sheet", bf16=False),
    Device("V100-PCIe-16GB", 112, 16, 900, None, _GEN3, "NVIDIA's V100 data sheet", bf16=False),
    Device("A100", 312, 80, 2039, 300, _GEN4, "NVIDIA's A100 data sheet"),
    Device("A100-40GB", 312, 40, 1555, 300, _GEN4, "NVIDIA's A100 data sheet"),
    Device("A100-PCIe", 312, 80, 1935, None, _GEN4, "NVIDIA's A100 data sheet"),
    Device("A100-PCIe-40GB", 312, 40, 1555, None, _GEN4, "NVIDIA's A100 data sheet"),
    Device("A800", 312, 80, 2039, 200, _GEN4, "NVIDIA's A800 data sheet"),
    Device("A800-PCIe", 312, 80, 1935, None, _GEN4, "NVIDIA's A800 data sheet"),
    Device("H100", 989, 80, 3350, 450, _GEN5, "NVIDIA's H100 data sheet"),
    Device("H100-PCIe", 756, 80, 2000, None, _GEN5, "NVIDIA's H100 data sheet"),
    Device("H100-NVL", 835, 94, 3900, None, _GEN5, "NVIDIA's H100 data sheet"),
    Device("H800", 989, 80, 3350, 200, _GEN5, "NVIDIA's H800 data sheet"),
    Device("H800-PCIe", 756, 80, 2000, None, _GEN5, "NVIDIA's H800 data sheet"),
    Device("H20", 148, 96, 4000, 450, _GEN5, "public reports of the H20"),
    Device("H20-3e", 148, 141, 4800, 450, _GEN5, "public reports of the H20"),
    Device("H200", 989, 141, 4800, 450, _GEN5, "NVIDIA's H200 data sheet"),
    Device("H200-NVL", 835, 141, 4800, None, _GEN5, "NVIDIA's H200 data sheet"),
    Device("GH200", 989, 96, 4000, None, None, "NVIDIA's GH200 data sheet"),
    Device("GH200-144GB", 989, 144, 4900, None, None, "NVIDIA's GH200 data sheet"),
    Device("B200", 2250, 180, 8000, 900, _GEN5, "NVIDIA's DGX B200 data sheet"),
    Device("GB200", 2500, 186, 8000, 900, None, "NVIDIA's DGX GB200 specifications"),
    # These are the sizes that nvidia-smi shows. The first two are sold as 288 GB, and the L40S
    # gives 3 of its 48 to ECC.
    Device("B300", 2250, 268, 8000, 900, None, "NVIDIA's DGX B300 data sheet"),
    Device("GB300", 2500, 277, 8000, 900, None, "NVIDIA's DGX GB300 specifications"),
    Device("L40S", 362, 45, 864, None, _GEN4, "NVIDIA's L40S data sheet"),
    Device("RTX-3090", 71, 24, 936, None, _GEN4, "NVIDIA's GA102 white paper"),
    Device("RTX-4090", 165.2, 24, 1008, None, _GEN4, "NVIDIA's Ada white paper"),
    Device("RTX-5080", 112.6, 16, 960, None, _GEN5, "NVIDIA's RTX Blackwell white paper"),
    Device("RTX-5090", 209.5, 32, 1792, None, _GEN5, "NVIDIA's RTX Blackwell white paper"),
    Device("RTX-A6000", 154.8, 48, 768, None, _GEN4, "NVIDIA's GA102 white paper"),
    Device("RTX-6000-Ada", 364.2, 48, 960, None, _GEN4, "NVIDIA's Ada white paper"),
    # The editions run at different clocks.
    Device("RTX-PRO-6000", None, 96, None, None, _GEN5, "NVIDIA's RTX PRO white paper"),
    Device("RTX-PRO-6000-Server", None, 96, 1597, None, _GEN5, "NVIDIA's product page"),
    Device("RTX-PRO-6000-Max-Q", 438.9, 96, 1792, None, _GEN5, "NVIDIA's RTX PRO white paper"),
    Device(
        "RTX-PRO-6000-Workstation", 503.8, 96, 1792, None, _GEN5, "NVIDIA's RTX PRO white paper"
    ),
    # One of the card's two devices. Its links depend on the board.
    Device("MI250X", 191.5, 64, 1638, None, None, "AMD's MI200 data sheet"),
    Device("MI300A", 980.6, 128, 5300, None, None, "AMD's MI300A data sheet"),
    Device("MI300X", 1307, 192, 5300, 448, _GEN5, "AMD's MI300X data sheet"),
    Device("MI325X", 1307, 256, 6000, 448, _GEN5, "AMD's MI325X data sheet"),
    Device("MI350X", 2300, 288, 8000, 537.6, _GEN5, "AMD's MI350X data sheet"),
    Device("MI355X", 2500, 288, 8000, 537.6, _GEN5, "AMD's MI355X data sheet"),
    Device("Gaudi2", 432, 96, 2460, None, _GEN4, "Intel's Gaudi 2 white paper"),
    Device("Gaudi3", 1678, 128, 3700, None, _GEN5, "Intel's Gaudi 3 white paper"),
)

_SPELLINGS = {
    r"gaudi[ -]+": "gaudi",
    r"\bhl-?225[bh]?\b": "gaudi2",
    r"\bhl-?325l?\b": "gaudi3",
    r"rtx(?=\w)": "rtx ",
    r"\b(\d{2,3}) ?g(?:i?b)?\b|\b(\d\d)\b": r"\1\2gb",
    r"(?<=gh200)[ -]+(?:120|240|480)gb": "",  # the memory of its CPU
}
# Words that make it another product, or a slice of one, unless the table's name has them too.
_VARIANT = re.compile(r"pcie|nvl|ti|super|d|laptop|mobile|max|mi250|mig|\d+[abcq]")


def find_device(name: str) -> Device | None:
    """By our name or the vendor's, such as `NVIDIA A100-SXM4-40GB`. The closest match wins."""
    words = _words(name)
    variants = set(filter(_VARIANT.fullmatch, words))
    matches = [device for device in DEVICES if variants <= _words(device.name) <= words]
    device = max(matches, key=lambda device: device.name.count("-"), default=None)
    sizes = [int(word[:-2]) for word in words if re.fullmatch(r"[1-9]\d{1,2}gb", word)]
    if not device or len(sizes) > 1:
        return None
    if sizes and sizes[0] != device.memory_gib:
        # A special build, whose memory and links are not those of the data sheet.
        return dataclasses.replace(device, memory_gib=sizes[0], memory_gb_s=None, link_gb_s=None)
    return device


def _words(name: str) -> set[str]:
    name = name.lower().replace("_", " ")
    for spelling, ours in _SPELLINGS.items():
        name = re.sub(spelling, ours, name)
    return set(re.findall(r"[a-z0-9]+", name))
