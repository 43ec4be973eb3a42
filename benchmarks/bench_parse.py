"""`muster parse` on large logs: its time must be linear, and its memory must not grow.

Each log is read at two sizes, one four times the other, by a whole process that prints the summary.
Time is CPU seconds, so that other work on the machine counts for less, and the median of three
turns. The first log is 400 MB (or `--gb`), and the others a tenth of that: lines of figures alone
are the worst case.
"""

import argparse
import os
import random
import sys
import tempfile
from pathlib import Path

from harness import report

CHATTER = (
    "gpu07:4121:4388 [3] NCCL INFO Channel 03/0 : 11[3] -> 12[4] [send] via NET/IB/3/GDRDMA\n"
    "[2031-02-03 04:05:06,789] [INFO] [checkpointing.py:41:save] wrote a shard in 0.25 s\n"
)


def megatron(step, dice):
    return (
        f" [2031-02-03 04:05:06] iteration {step:8}/ 9000000 | consumed samples: {step * 512:12} |"
        f" elapsed time per iteration (ms): {dice(4900, 5100):.1f} |"
        f" throughput per GPU (TFLOP/s/GPU): {dice(400, 420):.1f} |"
        f" learning rate: {dice(1e-4, 3e-4):.6E} | global batch size:   512 |"
        f" lm loss: {dice(2, 3):.6E} | loss scale: 1.0 | grad norm: {dice(0.1, 1):.3f} |"
        " number of skipped iterations:   0 | number of nan iterations:   0 |\n"
    )


def among_other_lines(step, dice):
    return megatron(step, dice) + CHATTER * 10


def torchtitan(step, dice):
    return (
        f"[rank0]:[titan] 2031-02-03 04:05:06,789 - root - INFO - \x1b[31mstep: {step:2}  "
        f"\x1b[32mloss: {dice(2, 3):7.4f}  \x1b[36mmemory: 68.57GiB(86.69%)  "
        f"\x1b[34mtps: {dice(6000, 7000):,.0f}  \x1b[36mtflops: {dice(380, 400):.2f}  "
        f"\x1b[35mmfu: {dice(38, 40):.2f}%\x1b[39m\n"
    )


def own(step, dice):
    return f"step={step} loss={dice(2, 3):.6f} step_time_ms={dice(40, 44):.3f} steps=90000000\n"


def nccl(step, dice):
    header = "# size count type redop root" + " time algbw busbw #wrong" * 2 + "\n"
    halves = (
        f"{dice(1e3, 1e4):8.1f} {dice(90, 99):7.2f} {dice(180, 198):7.2f}      0" for _ in "ab"
    )
    return (
        header * (step == 1)
        + f"{step * 4:12} {step:13}     float     sum      -1 {' '.join(halves)}\n"
    )


CASES = {
    "Megatron's steps among other lines": (among_other_lines, 1),
    "Megatron's steps alone": (megatron, 0.1),
    "torchtitan's steps alone": (torchtitan, 0.1),
    "`step=` lines alone": (own, 0.1),
    "nccl-tests' rows alone": (nccl, 0.1),
}


def write(path, line, size):
    dice, step = random.Random(1).uniform, 0
    with path.open("w") as file:
        while file.tell() < size:
            file.write("".join(line(step + n, dice) for n in range(1, 1001)))
            step += 1000


def measure(*arguments):
    """The CPU seconds and the peak megabytes of a Python process."""
    quiet = [(os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_WRONLY, 0) for number in (1, 2)]
    argv = [sys.executable, *map(str, arguments)]
    _, status, usage = os.wait4(os.posix_spawn(argv[0], argv, os.environ, file_actions=quiet), 0)
    assert status == 0, argv
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def parsed(path, line, size):
    write(path, line, size)
    return sorted(measure("-m", "muster", "parse", path, "--summary") for _ in range(3))[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gb", type=float, default=0.4)
    size = parser.parse_args().gb * 1e9
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "big.log")
        for name, (line, share) in CASES.items():
            megabytes = size * share / 1e6
            what = f"`parse`, {megabytes:,.0f} MB of {name}"
            quarter, _ = parsed(path, line, size * share / 4)
            whole, memory = parsed(path, line, size * share)
            detail = f"{whole:.1f} s; {megabytes / whole:.1f} MB/s"
            report(f"{what}: time over a quarter's", whole / quarter, at_most=5, detail=detail)
            every, most = measure("-m", "muster", "parse", path, "--json")
            detail = f"with every record as JSON: {most:.0f} MB, {every:.1f} s"
            report(f"{what}: memory", max(memory, most), "MB", at_most=200, detail=detail)


if __name__ == "__main__":
    main()
