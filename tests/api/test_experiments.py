"""`muster.run` and its kin, called as a program calls them."""

import asyncio
import csv
import io
import math
import pkgutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import muster

STEPS = "echo step=1 loss={{ n }}; echo step=2 loss=0.5"


def ids(experiment, **flags):
    return [one.record.id for one in muster.dry_run(experiment, **flags)]


def test_a_mapping_has_the_ids_and_parameters_of_the_same_file(here):
    file = here.experiment(
        """
        run: echo {{ lr }} {{ seq }} {{ seed }} {{ betas }} {{ data }} {{ fast }} {{ tag }} {{ x }}
        workdir: code
        nodes: 1
        env: {THREADS: 4, LR: 0.1}
        params: {betas: [0.9, 0.95], data: data/a, fast: true, tag: "007", x: null}
        sweep: {lr: [0.1, 0.001], seq: [1024, 2048], seed: [0, 1]}
        """
    )
    keys = {
        "run": "echo {{ lr }} {{ seq }} {{ seed }} {{ betas }} {{ data }} {{ fast }} {{ tag }} "
        "{{ x }}",
        "workdir": Path("code"),
        "nodes": np.int64(1),
        "env": {"THREADS": np.array(4), "LR": np.float64(0.1)},
        "params": {
            "betas": (0.9, 0.95),
            "data": Path("data/a"),
            "fast": np.True_,
            "tag": np.str_("007"),
            "x": None,
        },
        "sweep": {"lr": np.float32([0.1, 0.001]), "seq": np.array([1024, 2048]), "seed": range(2)},
    }
    here.write("code/job.sh", "")
    ours, theirs = ([one.record.run for one in muster.dry_run(e)] for e in (keys, file))
    assert len(ours) == 8 and ours[0].workdir == str(here.folder / "code")
    assert [(r.id, r.params, r.command) for r in ours] == [
        (r.id, r.params, r.command) for r in theirs
    ]
    typed = ["lr=0.3", "seq=1,2", "seed=5,6", "data=b", "fast=false"]
    given = {"lr": np.float32(0.3), "seq": np.arange(1, 3), "seed": range(5, 7), "data": Path("b")}
    assert ids(keys, set=given | {"fast": np.False_}) == ids(file, set=typed)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"nodes": 0}, "experiment['nodes']: nodes:"),
        ({"sweeep": {}}, 'Did you mean "sweep"'),
        ({"sweep": {"n": {1, 2}}}, "experiment['sweep']['n']: a set has no order"),
        ({"params": {"n": object()}}, "the type object"),
        ({"params": {"n": "a\0"}}, "NUL"),
        ({"sweep": {"n": range(10**12)}}, "Give fewer"),
        ({"run": None}, 'the key "run" is missing'),
    ],
)
def test_a_bad_mapping_names_its_place_and_writes_nothing(here, keys, words):
    with pytest.raises(muster.InputError) as raised:
        muster.run({"run": "true", **keys})
    assert words in str(raised.value) and not list(here.folder.iterdir())


def test_rows_and_records_of_a_result_a_state_and_a_folder(here, capfd):
    keys = {
        "run": f"test {{{{ n }}}} != 3; {STEPS} {{{{ lr }}}}",
        "params": {"lr": "3e-4"},
        "sweep": {"n": [1, 2, 3]},
    }
    result = muster.run(keys)
    rows = result.rows()
    assert (result.ok, result.exit_status, result.out) == (False, 1, here.out)
    assert [(row["n"], row["lr"], row["status"], row["loss"]) for row in rows] == [
        (1, 3e-4, "ok", 0.5),
        (2, 3e-4, "ok", 0.5),
        (3, 3e-4, "failed", None),
    ]
    assert set(rows[0]) == {*here.rows()[0], "lr"}
    csv.DictWriter(io.StringIO(), rows[0]).writerows(rows)
    records = [(row["n"], row["step"], row["loss"]) for row in result.records()]
    assert records == [(1, 1, 1), (1, 2, 0.5), (2, 1, 2), (2, 2, 0.5)]
    state = muster.status(here.out)
    assert rows == state.rows() == muster.rows(here.out) and not state.ok
    assert result.records() == state.records() == muster.records(here.out)
    assert capfd.readouterr() == ("", "")
    planned = muster.dry_run(keys)
    shown = [result, state, planned, *planned, *result.runs, result.runs[2].failure]
    assert max(len(repr(one).replace(str(here.folder), "")) for one in shown) < 160
    assert "muster.run(experiment" in result.report.read_text()
    assert [run.reused for run in muster.run(here.experiment(**keys)).runs] == [True, True, False]


def test_a_figure_that_is_not_a_number_stays_a_float(here):
    (row,) = muster.run({"run": "echo step=1 loss=nan"}).records()
    assert math.isnan(row["loss"])


def test_detach_wait_and_logs(here, tmp_path_factory):
    go = tmp_path_factory.mktemp("signs") / "go"
    state = muster.detach({"run": f"echo größe; until [ -e {go} ]; do sleep 0.05; done; echo end"})
    try:
        with pytest.raises(TimeoutError, match="has not ended"):
            muster.wait(state, timeout=0.2)
    finally:
        go.touch()
    seen = io.StringIO()
    assert muster.logs(state, follow=True, file=seen) == seen.getvalue() == "größe\nend\n"
    ended = muster.wait(state.out, timeout="2m")
    assert ended.ok and not ended.live and ended.rows()[0]["status"] == "ok"
    assert muster.logs(here.out, tail=1, rank=-1) == "end\n"
    with pytest.raises(muster.InputError, match="has the ranks 0 to 0"):
        muster.logs(here.out, rank=1)


def everything():
    keys = {"run": STEPS, "params": {"n": 1}}
    return [
        muster.run(keys),
        muster.wait(muster.detach(keys, out="results/other")),
        muster.exec("true", hosts="localhost"),
        muster.check(only="connection"),
        muster.sync("results/experiment/results.csv", "copy.csv", hosts="localhost"),
    ]


@pytest.mark.parametrize("inside", ["an event loop", "a thread"])
def test_it_works_inside(here, inside):
    async def cell():
        return everything()

    with ThreadPoolExecutor() as pool:
        results = pool.submit(everything).result() if inside == "a thread" else asyncio.run(cell())
    assert [result.ok for result in results] == [True] * 5


def test_no_module_shadows_a_public_name():
    assert not {module.name for module in pkgutil.iter_modules(muster.__path__)} & {*muster.__all__}


def test_importing_muster_loads_next_to_nothing():
    program = "import sys, muster; print(*sorted(m for m in sys.modules if 'muster.' in m))"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert loaded.split() == ["muster.core", "muster.core.version"]
