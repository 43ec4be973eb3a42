"""What the ranks do in the tests of `python -m muster_workloads.collectives`."""

import contextlib
import dataclasses
import io
import os
import time
from unittest import mock

from muster_workloads import collectives
from muster_workloads.collectives_cases import COLLECTIVES
from workloads.training import this_world


def run(flags, **variables):
    """What it prints, and what it exits with."""
    with (
        mock.patch.object(collectives, "join", lambda *_: contextlib.nullcontext(this_world())),
        mock.patch.dict(os.environ, variables),
        contextlib.redirect_stdout(io.StringIO()) as log,
        contextlib.redirect_stderr(log),
    ):
        try:
            collectives.main(flags.split())
        except SystemExit as end:
            return log.getvalue(), end.code
    return log.getvalue(), 0


def run_preloading(library):
    return run("", LD_PRELOAD=library)


def run_with_faults(flags):
    """Rank 2 is slow in each broadcast, and each reduce_scatter loses one value on every rank."""
    with mock.patch.dict(COLLECTIVES):
        _spoil("broadcast", lambda world, case: time.sleep(0.05 * (world.rank == 2)))
        _spoil("reduce_scatter", lambda world, case: case.output[:1].zero_())
        return run(flags)


def _spoil(name, fault):
    sound = COLLECTIVES[name]

    def build(world, *rest):
        case = sound.build(world, *rest)
        return dataclasses.replace(case, call=lambda: (case.call(), fault(world, case)))

    COLLECTIVES[name] = dataclasses.replace(sound, build=build)
