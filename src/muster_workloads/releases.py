"""Which release of torch this is."""

from __future__ import annotations

import re

import torch


def torch_since(major: int, minor: int) -> bool:
    """Vendors' images hold builds such as 2.8.0a0, which sort before 2.8 but have its features."""
    return tuple(map(int, re.findall(r"\d+", str(torch.__version__))[:2])) >= (major, minor)
