"""What the benchmarks share: timing beside a peer in one run, and one way to print a figure."""

import compileall
import statistics
import time
from pathlib import Path

# As an install does. A checkout may be read-only, or Python told to keep no bytecode.
compileall.compile_dir(Path(__file__).parents[1] / "src", quiet=1)


def seconds(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def side_by_side(contenders, rounds=5, warm_up=1):
    """The median seconds of each function, by name. They take turns, so drift hits all alike."""
    times = {name: [] for name in contenders}
    for _ in range(warm_up + rounds):
        for name, function in contenders.items():
            times[name].append(seconds(function))
    return {name: statistics.median(taken[warm_up:]) for name, taken in times.items()}


def report(what, value, unit="x", at_most=None, at_least=None, detail=""):
    """Print a row of the table in docs/benchmarks.md. `detail` has the figures behind a ratio."""
    unit = unit if unit in ("x", "%") else f" {unit}"
    target = verdict = ""
    if at_most is not None:
        target, verdict = f"at most {at_most:g}{unit}", "met" if value <= at_most else "**missed**"
    if at_least is not None:
        met = value >= at_least
        target, verdict = f"at least {at_least:g}{unit}", "met" if met else "**missed**"
    print(f"| {what} | {value:.3g}{unit} | {target} | {verdict} | {detail} |", flush=True)
