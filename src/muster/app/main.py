"""Where the zipapp starts."""

from __future__ import annotations

import importlib
import sys
from pathlib import Path

from muster.core.collector import collect_less
from muster.core.errors import MusterError, disk_error

_ROLES = {"batch": "batch.controller", "background": "background", "service": "remote.service"}


def main() -> None:
    if len(sys.argv) != 3 or sys.argv[1] not in _ROLES:
        sys.exit("This is Muster's controller. `muster run` starts it.")
    collect_less()
    role = importlib.import_module(f"muster.app.{_ROLES[sys.argv[1]]}")
    try:
        sys.exit(role.main(Path(sys.argv[2])))
    except MusterError as error:
        print(f"muster: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except OSError as error:
        sys.exit(f"muster: {disk_error(error, sys.argv[2])}")
