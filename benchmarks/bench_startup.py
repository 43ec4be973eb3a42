"""`muster --help`, which loads every command, beside `python -c "import click"`."""

import subprocess
import sys
from pathlib import Path

from harness import report, side_by_side


def main():

    def runner(*argv):
        return lambda: subprocess.run(argv, check=True, stdout=subprocess.DEVNULL)

    times = side_by_side(
        {
            "muster": runner(Path(sys.executable).with_name("muster"), "--help"),
            "click": runner(sys.executable, "-c", "import click"),
        },
        rounds=41,
    )
    detail = f"{times['muster'] * 1000:.0f} ms against {times['click'] * 1000:.0f} ms"
    ratio = times["muster"] / times["click"]
    report("`muster --help` against importing click", ratio, at_most=2, detail=detail)


if __name__ == "__main__":
    main()
