"""The signal that warns of a time limit. The trainer answers it between two steps."""

from __future__ import annotations

import argparse
import os
import signal

UNFINISHED = 75  # EX_TEMPFAIL: the same command goes on from the checkpoint


def signal_named(text: str) -> signal.Signals:
    name = "SIG" + text.upper().removeprefix("SIG")
    if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP"):
        raise argparse.ArgumentTypeError(f"{text} is not a signal that can be caught, like USR1")
    return signal.Signals[name]


class SignalListener:
    """Only notes the signal: all ranks must save the same step, and it may reach just one."""

    def __init__(self, number: signal.Signals) -> None:
        self.heard, self.name = False, number.name
        signal.signal(number, self._hear)
        if "SLURM_JOB_ID" in os.environ:  # Slurm leaves time to save between SIGTERM and SIGKILL
            signal.signal(signal.SIGTERM, self._hear)

    def _hear(self, number: int, frame: object) -> None:
        self.heard, self.name = True, signal.Signals(number).name
