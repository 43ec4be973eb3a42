"""`python -m muster_workloads.collectives` on real gloo ranks."""

import pytest

from muster_workloads import collectives
from muster_workloads.collectives_cases import COLLECTIVES
from project import Project

RANKS = 3
BUS_FACTORS = {
    "all_reduce": 4 / 3,
    **dict.fromkeys(("all_gather", "reduce_scatter", "alltoall"), 2 / 3),
    **dict.fromkeys(("broadcast", "reduce", "sendrecv"), 1),
}
# The last rank is slow in each broadcast, and each reduce_scatter loses one value on every rank.
FAULTY = """
import contextlib, dataclasses, sys, time
from muster_workloads import collectives, collectives_cases as cases, world

def spoil(name, fault):
    sound = cases.COLLECTIVES[name]
    def build(where, *rest):
        case = sound.build(where, *rest)
        return dataclasses.replace(case, call=lambda: (case.call(), fault(where, case)))
    cases.COLLECTIVES[name] = dataclasses.replace(sound, build=build)

with world.join() as joined:
    collectives.join = lambda *_: contextlib.nullcontext(joined)
    collectives.main("--collective all -b 1K -e 20K -f 16 -n 2 --warmup 1".split())
    collectives.main("--collective all -e 1K -n 1 --warmup 0 --dtype bfloat16".split())
    spoil("broadcast", lambda where, case: time.sleep(0.05 * (where.rank == 2)))
    spoil("reduce_scatter", lambda where, case: case.output[:1].zero_())
    try:
        collectives.main("--collective broadcast,reduce_scatter -e 1K -n 2 --warmup 0".split())
    except SystemExit as error:
        print(error, file=sys.stderr)
"""


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    """One job serves all the tests, because starting torch takes longer than they do."""
    project = Project(tmp_path_factory.mktemp("collectives"))
    project.write("faulty.py", FAULTY)
    project.experiment(run="python faulty.py", ranks_per_node=RANKS)
    (run,) = project.run("--json", status=1).runs
    return run, project.rows("records.csv"), project.log(run["id"]).read_text()


def test_every_collective_is_right_and_has_the_bandwidths_of_nccl_tests(ran):
    rows = ran[1][: 3 * len(COLLECTIVES)]
    assert {row["collective"] for row in rows} == set(BUS_FACTORS)
    assert [row["type"] for row in rows] == ["float"] * 14 + ["bfloat16"] * 7
    for row in rows:
        size, time, algbw, busbw = (
            float(row[name]) for name in ("size_bytes", "time_us", "algbw_gb_s", "busbw_gb_s")
        )
        factor = BUS_FACTORS[row["collective"]]
        width = (4 if row["type"] == "float" else 2) * (RANKS if factor == 2 / 3 else 1)
        assert float(row["wrong"]) == 0
        assert size == float(row["count"]) * width
        assert algbw == pytest.approx(size / time / 1e3, rel=1e-3)
        assert busbw == pytest.approx(algbw * factor, rel=1e-3)


def test_the_slowest_rank_sets_the_time(ran):
    row = ran[1][-2]
    assert row["collective"] == "broadcast" and float(row["time_us"]) >= 50_000


def test_wrong_values_are_counted_on_all_ranks_and_fail_the_run(ran):
    run, rows, log = ran
    assert float(rows[-1]["wrong"]) == RANKS
    assert run["status"] == "failed" and "3 values came out wrong" in log


@pytest.mark.parametrize(
    "flags, message",
    [("--collective allreduce", "none of all_reduce"), ("-b 2K -e 1K", "above"), ("-e 1X", "size")],
)
def test_bad_flags_are_named(flags, message, capsys):
    with pytest.raises(SystemExit):
        collectives.main(flags.split())
    assert message in capsys.readouterr().err


def test_a_library_that_did_not_load_is_never_timed(monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", "/nowhere/libnccl.so")
    with pytest.raises(SystemExit, match="could not load"):
        collectives.main([])
