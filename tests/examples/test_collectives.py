"""examples/collectives, by the commands of its README."""

import csv
import shlex

import pytest

import muster
from lab.machine import REPOSITORY
from results.logs import megatron, nccl

EXAMPLE = REPOSITORY / "examples/collectives"
LIBRARIES = ["nccl", "msccl", "tccl"]


@pytest.fixture
def example(project):
    for file in EXAMPLE.glob("*.yaml"):
        project.write(file.name, file.read_bytes())
    return project


def in_readme(start):
    lines = (EXAMPLE / "README.md").read_text().replace("\\\n", "").splitlines()
    (line,) = (line for line in lines if line.strip().startswith(f"muster {start}"))
    return shlex.split(line)[1:]


def table(file):
    with file.open(newline="") as opened:
        return list(csv.reader(opened))


@pytest.mark.parametrize("name, runs", [("experiment", 120), ("training", 27), ("tccl-search", 1)])
def test_the_real_ones_need_no_cluster_for_a_dry_run(example, name, runs):
    assert len(list(muster.dry_run(example.folder / f"{name}.yaml"))) == runs


def test_the_small_one_runs_and_is_pivoted(example):
    example.muster(*in_readme("run small.yaml"), "--set", "op=all_gather")
    example.muster(*in_readme("report results/small"))
    heading, row = table(example.folder / "small.csv")
    assert heading[-2:] == ["gloo", "checked"] and all(float(cell) > 0 for cell in row[-2:])


@pytest.mark.parametrize(
    "name, settings, reference, heading, rows",
    [
        (
            "collectives",
            ["op=AllReduce", "shape=1x2,2x1", ".launcher=none"],
            "eval_cc_result.csv",
            "system,op,num_node x num_gpu",
            ["AllReduce,1x2", "AllReduce,2x1"],
        ),
        (
            "training",
            ["model=gpt,t5", "tp_degree=2", ".launcher=none"],
            "eval_dl_result.csv",
            "system,model,tp_degree",
            ["gpt,2", "t5,2"],
        ),
    ],
)
def test_the_real_ones_meet_the_papers_tables(example, name, settings, reference, heading, rows):
    """Scripts stand in for the programs, and the libraries are empty files."""
    example.write("cluster.yaml", "local: 3")
    for library in LIBRARIES:
        example.write(f"{library}/build/lib/libnccl.so", "")
    example.write("nccl-tests/build/all_reduce_perf", f"#!/bin/sh\necho '{nccl()}'", 0o755)
    for script in ("gpt", "gpt_msccl", "t5", "t5_msccl"):
        example.write(f"Megatron-LM/pretrain_{script}.py", f"print({megatron()!r})")
    flags = [word for one in (*settings, f"root={example.folder}") for word in ("--set", one)]
    example.muster("run", "training.yaml" if name == "training" else "experiment.yaml", *flags)

    report = in_readme(f"report results/{name}")
    example.muster(*report)
    ours = table(example.folder / report[-1])
    assert ours[0][-3:] == LIBRARIES and len(ours) == 3
    figure = float(ours[1][-1])
    for factor, status in ((1.04, 0), (1.07, 3)):
        lines = [f"a,{row},{figure},{figure},{figure * factor}" for row in rows]
        text = "\n".join([f"{heading},nccl,msccl,tccl", *lines, f"b,{rows[0]},1,1,1"])
        example.write(reference, text)
        example.muster(*in_readme(f"compare results/{name}"), status=status)
