"""examples/megatron-slurm."""

import pytest

import muster
from lab.machine import REPOSITORY


@pytest.fixture
def example(project):
    for file in (REPOSITORY / "examples/megatron-slurm").glob("*.yaml"):
        project.write(file.name, file.read_bytes())
    return project


def test_the_real_one_gives_sixteen_ranks_on_two_nodes(example):
    document = example.run("--dry-run", "--json").json
    ((run,), (script,)) = document["runs"], document["scripts"]
    assert run["remark"] is None
    assert [len(node["processes"]) for node in run["job"]["nodes"]] == [8, 8]
    for option in ("nodes=2", "gpus-per-node=8", "time=12:00:00", "account=my-project"):
        assert f"#SBATCH --{option}\n" in script["text"]


@pytest.mark.parametrize("setting", ["heads=4", "layers=31", ".nodes=1"])
def test_a_layout_that_cannot_work_is_never_queued(example, setting):
    planned = muster.dry_run(example.folder / "experiment.yaml", out=example.out, set=[setting])
    assert [one.record.status for one in planned] == ["skipped"]
    assert planned.scripts() == []


def test_the_small_one_trains(example):
    (run,) = example.muster("run", "small.yaml", "--json").runs
    assert run["metrics"]["step"] == 6
