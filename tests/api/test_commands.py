"""Each function gives what its command's --json prints."""

import numpy as np
import pytest

import muster


def same(project, result, *words):
    assert result.to_json() == project.muster(*words, status=result.exit_status).json
    assert result.ok == (result.exit_status == 0) and len(repr(result)) < 120
    assert len({tuple(row) for row in result.rows()}) == 1


def test_exec(here, capfd):
    here.write("cluster.yaml", "local: 2")
    text = 'echo $MUSTER_HOST; echo no >&2; test "$MUSTER_HOST" = local0'
    result = muster.exec(text)
    assert [(r["host"], r["exit"], r["stdout"], r["stderr"]) for r in result.rows()] == [
        ("local0", 0, "local0\n", "no\n"),
        ("local1", 1, "local1\n", "no\n"),
    ]
    assert result.exit_status == 1 and capfd.readouterr() == ("", "")
    same(here, result, "exec", "--json", text)
    assert muster.exec(["echo", "$a b", 3], exclude=["local1"]).hosts["local0"].stdout == "$a b 3\n"
    assert "timed out" in muster.exec("sleep 60", timeout=0.2).hosts["local0"].error


def test_check(here):
    added = {"name": "data", "run": "false", "severity": "warn"}
    keys = {"run": "true", "cluster": {"local": 1, "checks": {"add": [added]}}}
    assert muster.check(keys, only="data").ok
    result = muster.check(keys, only=["data"], strict=True, junit="check.xml")
    assert result.exit_status == 1 and 'failures="1"' in (here.folder / "check.xml").read_text()
    same(here, result, "check", here.experiment(**keys), "--only", "data", "--strict", "--json")


def test_sync(here, capfd):
    here.write("a/kept", "1")
    here.write("a/left.log", "2")
    flags = {"hosts": ["localhost"], "skip": "*.log"}
    planned = muster.sync("a", here.folder / "b", dry_run=True, **flags)
    same(here, planned, "sync", "a", "b", "-w", "localhost", "--skip=*.log", "--dry-run", "--json")
    assert muster.sync("a", "b", **flags).rows()[0]["files"] == 1
    assert [path.name for path in (here.folder / "b").iterdir()] == ["kept"]
    assert capfd.readouterr() == ("", "")


def test_parse(here):
    here.write("a.log", "step=1 loss=2.5\nstep=2 loss=2\n")
    here.write("b.log", "step=1 loss=nan\n")
    result = muster.parse("a.log")
    assert result.records() == [
        {"file": "a.log", "run": 0, "step": 1, "loss": 2.5},
        {"file": "a.log", "run": 0, "step": 2, "loss": 2},
    ]
    same(here, result, "parse", "a.log", "--json")
    both = muster.parse(["a.log", "b.log"], summary=True, strict=True)
    assert both.exit_status == 1 and both.rows()[0]["loss"] == 2 and both.rows()[1]["warnings"]
    same(here, both, "parse", "a.log", "b.log", "--summary", "--strict", "--json")


def test_compare(here):
    here.write("new.csv", "gpus,tflops\n8,100\n16,180\n")
    here.write("old.csv", "gpus,tflops\n8,100\n16,200\n")
    result = muster.compare("new.csv", "old.csv", key="gpus")
    assert [row["deviation_percent"] for row in result.rows()] == [0, -10]
    assert result.exit_status == 3
    same(here, result, "compare", "new.csv", "old.csv", "--key", "gpus", "--json")
    for flags in ({"tolerance": "11%"}, {"tolerance": {"tflops": 20}}, {"where": {"gpus": 8}}):
        assert muster.compare("new.csv", "old.csv", **flags).ok
    assert not muster.compare("new.csv", min={"tflops": np.float32(150)}).ok


def test_plan(here, capfd):
    result = muster.plan(preset="llama-3-8b", gpus=np.int64(16), seq="8K", tokens=3e11, mfu=0.5)
    assert result.budget.mfu == 50 and capfd.readouterr() == ("", "")
    words = "--preset llama-3-8b --gpus 16 --seq 8192 --tokens 300B --mfu 50% --json"
    same(here, result, "plan", *words.split())


def test_dry_run(here):
    file = here.experiment(run="echo {{ n }}", sweep={"n": [1, 2]})
    same(here, muster.dry_run(file), "run", file, "--dry-run", "--json")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: muster.exec("true"), "no hosts are named"),
        (lambda: muster.exec("true", hosts=[]), "no hosts are named"),
        (lambda: muster.exec([], hosts="localhost"), "is empty"),
        (lambda: muster.exec("true", hosts="localhost", fanout=0), "--fanout"),
        (lambda: muster.exec("true", hosts="localhost", timeout=-1), "--timeout"),
        (lambda: muster.check(only="gpu-eec"), 'Did you mean "gpu-ecc"'),
        (lambda: muster.sync("absent", hosts="localhost"), "absent"),
        (lambda: muster.parse([]), "name a log"),
        (lambda: muster.compare("a.csv", "b.csv", tolerance=-1), "not a tolerance"),
        (lambda: muster.compare("a.csv", "b.csv", direction="up"), "--direction"),
        (lambda: muster.compare("a.csv", min=3), "names with values"),
        (lambda: muster.plan(preset="llama-3-8b", gpus=0), "--gpus"),
        (lambda: muster.plan(preset="llama-3-8b", zero=4), "--zero"),
        (lambda: muster.wait("absent"), "no experiment has started"),
        (lambda: muster.logs("absent", tail=-1), "--tail"),
    ],
)
def test_bad_input(here, call, words):
    with pytest.raises(muster.InputError, match=words):
        call()


def test_a_misspelt_argument_is_refused(here):
    with pytest.raises(TypeError, match="'host'"):
        muster.exec("true", host="localhost")
    with pytest.raises(TypeError, match="'gups'"):
        muster.plan(gups=8)
