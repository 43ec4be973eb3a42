"""Where Muster is installed for the user. A controller's zipapp carries that in a file."""

from __future__ import annotations

import os
from importlib import resources

FILE = "origin.txt"  # beside this module

_carried = resources.files("muster.core") / FILE
FOLDER = (
    os.fsdecode(_carried.read_bytes())
    if _carried.is_file()
    else os.path.realpath(f"{__file__}/../../..")
)
