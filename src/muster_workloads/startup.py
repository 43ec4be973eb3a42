"""Starting and ending quickly, which for a short job means keeping the garbage collector off torch.

Importing torch makes some 250,000 objects that live to the end. The collector would walk them again
and again as they are made, and several times more at exit: a third of a short job's time.
"""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def importing_torch() -> Iterator[None]:
    """For the first import of torch. A program that has it already is left as it is."""
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
