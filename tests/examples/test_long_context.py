"""The long-context recipe: its small variant runs, and the real one is planned."""

import shlex
import shutil

import pytest

import muster
from lab.machine import REPOSITORY
from workloads.ranks import on_ranks


@pytest.fixture
def recipe(project):
    shutil.copytree(REPOSITORY / "examples/long-context", project.folder, dirs_exist_ok=True)
    return project


def test_every_method_reaches_the_same_loss(recipe):
    runs = recipe.muster("run", "small.yaml", "--json").runs
    assert [run["params"]["method"] for run in runs] == ["burst", "burst", "ring", "ulysses"]
    losses = [run["metrics"]["loss"] for run in runs]
    assert losses == pytest.approx([losses[0]] * 4, abs=1e-3)


def test_the_real_one_is_planned_without_a_cluster_and_the_trainer_takes_its_flags(recipe):
    done = recipe.run("--dry-run")
    assert "skipped" not in done.text and "Warning" not in done.text
    runs = [preview.record.run for preview in muster.dry_run(recipe.folder / "experiment.yaml")]
    variants = {"built-in", "megatron", "megatron-deepspeed", "internevo"}
    assert {run.params["variant"] for run in runs} == variants
    assert all(run.world_size == run.params["cp"] for run in runs)
    ours = [(run.world_size, shlex.split(run.command)[3:]) for run in runs if run.uses_workloads]
    (settings,) = on_ranks(1, "training.settings", *ours)
    assert len(set(settings)) == len(ours) == 36
