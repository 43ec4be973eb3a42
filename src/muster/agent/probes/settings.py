"""Reading the kernel's settings, and the files that make them last."""

import glob
import os
from typing import Dict, List, Optional

from muster.agent.runtime import native


def read(patterns: List[str]) -> Dict[str, Optional[str]]:
    """The text of each file that matches, or None where this user may not read it."""
    found: Dict[str, Optional[str]] = {}
    for pattern in patterns:
        for name in sorted(filter(os.path.isfile, glob.glob(native.path(pattern)))):
            try:
                with open(name, "rb") as file:
                    found[native.fsdecode(name)] = native.fsdecode(file.read())
            except PermissionError:
                found[native.fsdecode(name)] = None
            except OSError:
                pass  # the governor of a CPU that is offline, for one
    return found
