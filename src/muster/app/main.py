"""Where the zipapp starts."""

from __future__ import annotations

import importlib
import logging
import os
import sys
from pathlib import Path

from muster.app import plugins
from muster.core import debug
from muster.core.collector import collect_less
from muster.core.errors import MusterError, disk_error

_ROLES = {"batch": "batch.controller", "background": "background", "service": "remote.service"}


def main() -> None:
    if len(sys.argv) != 3 or sys.argv[1] not in _ROLES:
        sys.exit("This is Muster's controller. `muster run` starts it.")
    collect_less()
    zipapp, role, folder = Path(sys.argv[0]), sys.argv[1], Path(sys.argv[2])
    if os.environ.pop(debug.VARIABLE, None):
        debug.log.setLevel(logging.DEBUG)  # a service passes that on to the controller it starts
    try:
        plugins.arrive(zipapp)
        if role != "service":  # which must answer `status` and `cancel` in any case
            plugins.require()
            if debug.is_on():
                debug.write_to(folder / "debug.log")
        sys.exit(importlib.import_module(f"muster.app.{_ROLES[role]}").main(folder))
    except MusterError as error:
        print(f"muster: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except OSError as error:
        sys.exit(f"muster: {disk_error(error, sys.argv[2])}")
