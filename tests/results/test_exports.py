import csv
import io
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from muster.core.record import Failure
from results.folders import filled
from results.reading import muster

ODD = r"=1+1 & 50% \input{x} | *a_b* <i>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    def output(method, seq, repeat):
        if (method, seq) == (ODD, 2048):
            return Failure("gpu-out-of-memory", "It is full.")
        return f"result: tflops_per_gpu={seq / 10 + repeat} memory_gib=3\n"

    def amend(record):
        record.reductions = {"memory_gib": "max"}

    sweep = {"method": ["ring", ODD], "seq": [1024, 2048]}
    place = tmp_path_factory.mktemp("exports")
    return filled(place, output, amend=amend, sweep=sweep, repeat=3)[0].root


def test_the_csv_is_pivoted_and_serves_as_a_wide_reference(folder, tmp_path):
    muster("report", folder, "--out", tmp_path / "table.csv")
    assert list(csv.reader(io.StringIO((tmp_path / "table.csv").read_text()))) == [
        ["method", "1024", "2048"],
        ["ring", "103.4", "205.8"],
        [f"'{ODD}", "103.4", ""],
    ]
    muster("compare", folder, tmp_path / "table.csv", "--wide", "seq=tflops_per_gpu")
    assert f"'{ODD}" in (folder / "results.csv").read_text()


def test_markdown(folder):
    flags = "--table", "markdown", "--across", "method", "--metric", "memory_gib"
    assert muster("report", folder, *flags).out.splitlines() == [
        "peak memory (GiB), max",
        "",
        r"| seq | method=ring | method==1+1 \& 50% \\input{x} \| \*a_b\* \<i\> |",
        "| --- | --: | --: |",
        "| 1024 | 3 | 3 |",
        "| 2048 | 3 | OOM |",
    ]


def test_latex(folder):
    lines = muster("report", folder, "--table", "latex").out.splitlines()
    assert lines[0] == r"\begin{tabular}{lrr}"
    assert lines[-3] == (
        r"=1+1 \& 50\% \textbackslash{}input\{x\} \textbar{} {*}a\_b{*} \textless{}i\textgreater{}"
        r" & 103.4 $\pm$ 2.5 & OOM \\"
    )


def test_a_constant_that_differs_between_folders_becomes_an_axis(tmp_path):
    for size in (7, 13):
        keys = {"params": {"size": size}, "run": "true {{ size }}"}
        filled(tmp_path, lambda size, repeat: f"result: score={size * 2}\n", f"m{size}", **keys)
    done = muster("report", tmp_path / "m7", tmp_path / "m13", "--table", "csv")
    assert done.out == "size,score\n7,14\n13,26\n"


def test_a_deleted_report_comes_back_the_same(folder):
    before = (folder / "report.html").read_text()
    (folder / "report.html").unlink()
    assert muster("report", folder, "--json").json["file"] == str(folder / "report.html")
    assert (folder / "report.html").read_text() == before


def test_bad_input_is_exit_2(folder):
    for arguments, said in (
        ([folder / "none"], "does not exist"),
        ([folder.parent], f"Did you mean {folder}?"),
        ([folder, "--metric", "tflops_gpu"], 'Did you mean "tflops_per_gpu"'),
        ([folder, "--baseline", "method=rign"], 'Did you mean "method=ring"'),
        ([folder, "--across", "nodes"], "no swept parameter"),
        ([folder, "--out", folder / "results.csv"], "would be lost"),
    ):
        assert said in muster("report", *arguments, status=2).err


FIGURES = st.sampled_from(["0", "-1", "2.5", "1e-320", "1e308", "-1e308", "nan", "inf", "", "7"])
VALUES = st.sampled_from([0, -1, 1, 2, 1e308, "", "a", "nan", True, [1]])


@settings(max_examples=15)
@given(st.lists(VALUES, min_size=1, max_size=2, unique_by=str), st.data())
def test_no_figures_or_parameters_break_the_page_or_a_table(tmp_path_factory, values, data):
    def output(**_):
        figures = (data.draw(FIGURES) for _ in range(4))
        return "step=1 step_time_ms={} tokens_per_s={}\nstep={} step_time_ms={}\n".format(*figures)

    place = tmp_path_factory.mktemp("odd")
    (place / "paper.csv").write_text(f"step_time_ms\n{data.draw(FIGURES) or 1}\n")
    sweep = {"a": values, "nodes": [1, 2]}
    store, *_ = filled(place, output, sweep=sweep, repeat=2, expect="paper.csv")
    assert 'class="verdict' in store.report.read_text()
    assert muster("report", store.root, "--table", "latex").out.endswith("\\end{tabular}\n")
    shutil.rmtree(place)
