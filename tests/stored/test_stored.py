"""Results folders as released versions wrote them. Add one for each format, and change none."""

import json
import shutil
from pathlib import Path

import pytest

from project import Project

FOLDERS = sorted(Path(__file__).parent.glob("format-*"))


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def old(request, tmp_path):
    return Project(shutil.copytree(request.param, tmp_path / "old"))


def test_it_opens_whole(old):
    good, flaky, large = old.muster("status", "results/stored", "--json").runs
    assert (good["status"], good["hosts"]) == ("ok", ["local0", "local1"])
    assert good["metrics"] == {"step": 3, "loss": 3, "step_time_ms": 12.5, "score": 0.5}
    assert (flaky["params"], flaky["attempts"]) == ({"method": "flaky", "size": 2}, 2)
    assert (large["failure"]["cause"], large["failure"]["rank"]) == ("gpu-out-of-memory", 1)
    assert "score=0.5" in old.muster("logs", "results/stored", "--run", flaky["id"]).out
    old.muster("compare", "results/stored", "paper.csv", "--partial")
    old.muster("report", "results/stored")
    page = (old.folder / "results/stored/report.html").read_text()
    assert "2 checks met what was expected" in page and "CUDA out of memory" in page


def test_its_finished_runs_are_reused(old):
    old.out = old.folder / "results/stored"
    *finished, failed = old.rows()
    # From format 2 on, a run knows its Python's packages, and this machine has others.
    known = json.loads((old.out / "manifest.json").read_text())["format"] > 1
    assert "2 finished runs reused" in old.run(*["--keep"] * known).err
    assert list(old.rows()[0]) == list(dict.fromkeys([*failed, "warnings"]))
    *reused, again = ({name: row[name] for name in failed} for row in old.rows())
    if known:
        assert all("Kept by --keep" in row.pop("warnings") for row in reused)
        assert all(row.pop("warnings", "") == "" for row in finished)
    assert reused == finished
    # It runs again, and its other rank may or may not print some figures before it is ended.
    figures = dict.fromkeys(("step", "loss", "step_time_ms", "score"))
    assert list(again) == list(failed) and again | figures == failed | figures


def test_format_2_gives_back_its_code(tmp_path):
    old = Project(shutil.copytree(FOLDERS[1], tmp_path / "old"))
    old.write("job.sh", "exit 1")
    old.muster("restore", "results/stored", "--run", "method=flaky", "code")
    for name in ("job.sh", "experiment.yaml"):
        assert (old.folder / "code" / name).read_bytes() == (FOLDERS[1] / name).read_bytes()


def test_format_2_knows_that_its_code_is_the_same_and_its_python_is_not(tmp_path):
    old = Project(shutil.copytree(FOLDERS[1], tmp_path / "old"))
    assert old.run("--dry-run").text.count("it has finished, and is reused") == 2  # asks no node
    assert "Running 2 runs again: the inputs have changed" in old.run().err


def test_format_1_says_that_its_inputs_were_not_recorded(tmp_path):
    old = Project(shutil.copytree(FOLDERS[0], tmp_path / "old"))
    for command in (["status", "results/stored"], ["run", "experiment.yaml"]) * 2:
        good = old.muster(*command, "--json").runs[0]
        assert "were not all recorded" in good["warnings"][0]
    old.write("config.json", "{}")
    assert "config.json (new)" in old.run().err


def test_format_1_is_not_reused_after_an_edit(tmp_path):
    old = Project(shutil.copytree(FOLDERS[0], tmp_path / "old"))
    old.write("job.sh", (old.folder / "job.sh").read_text() + "\n")
    assert [(run["reused"], run["warnings"]) for run in old.run("--json").runs][:2] == [
        (False, [])
    ] * 2


def test_format_1_keeps_the_ids_that_its_after_steps_were_part_of(tmp_path):
    old = Project(shutil.copytree(Path(__file__).with_name("after-steps-1"), tmp_path / "old"))
    (folder,) = old.out.glob("runs/*")
    text = (old.folder / "experiment.yaml").read_text()
    for word, steps in (("one", 0), ("two", 1), ("two", 0)):
        old.experiment(text.replace("one", word))
        done = old.run("--json")
        assert [(run["id"], run["reused"]) for run in done.runs] == [(folder.name, True)]
        assert done.err.count("Running step") == steps
