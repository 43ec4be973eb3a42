"""The controller of a job that logs on 1,024 and on 4,096 nodes.

`muster run` starts 8 ranks on each node, for one second. Each rank logs 400 lines (34 kB), and the
nodes share no storage, so the controller fetches every log. The nodes are simulated, and speak the
real protocol over pipes (tests/lab/simulated.py). The time is the whole command's, and includes
the simulator's. The job is short so that no work of the controller hides behind it. The memory is
the controller's peak resident size. An argument sets the number of rounds.
"""

import sys
import tempfile
from pathlib import Path
from statistics import median

from harness import report
from lab.simulated import log_text, run_job

FEW, MANY = 1024, 4096
RANKS, LINES, SECONDS = 8, 400, 1
ROUNDS = int(sys.argv[1]) if sys.argv[1:] else 3


def measure(nodes):
    with tempfile.TemporaryDirectory() as folder:
        measured = run_job(Path(folder), nodes, RANKS, LINES, SECONDS)
        sizes = [log.stat().st_size for log in measured.logs]
        assert sizes == [len(log_text(LINES))] * nodes * RANKS
    return measured


def main():
    rounds = [(measure(FEW), measure(MANY)) for _ in range(ROUNDS)]
    peak = max(measured.peak_mb for _, measured in rounds)
    report(f"Controller's memory, a job that logs on {MANY:,} nodes", peak, "MB", at_most=1000)
    for name, field, unit, most in (
        ("Time", "seconds", "s", 4.4),
        ("Bytes sent", "sent_mb", "MB", 4.4),
        ("CPU time of the controller and its ssh processes", "cpu_seconds", "s", None),
    ):
        few, many = (median(getattr(pair[n], field) for pair in rounds) for n in (0, 1))
        detail = f"{many:.1f} {unit} against {few:.1f} {unit}"
        what = f"{name} on {MANY:,} nodes against {FEW:,}"
        report(what, many / few, at_most=most, detail=detail)


if __name__ == "__main__":
    main()
