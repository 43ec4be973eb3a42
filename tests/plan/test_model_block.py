"""An experiment's `model:` block."""

import pytest


def test_impossible_layouts_are_skipped_and_mfu_follows_from_step_time(project):
    project.experiment("""
        cluster: {local: 1}
        ranks_per_node: 2
        run: touch ran-{{ tp }}; echo step=1 loss=2 step_time_ms=4000
        sweep: {tp: [2, 3]}
        model: {preset: gpt-22b, tp: "{{ tp }}", global_batch: 4, gpu: A100}
    """)
    done = project.run("--json")
    ran, skipped = done.runs
    assert (ran["status"], skipped["status"]) == ("ok", "skipped")
    assert "is skipped: heads (64) must divide by tp (3). Try tp 2 or 4." in done.err
    assert "the model is unlikely to fit" in done.err
    assert [path.name for path in project.folder.glob("ran-*")] == ["ran-2"]
    # The paper's 8 devices take 1.10 s for 41.65%.
    assert ran["metrics"]["mfu"] == pytest.approx(41.65 * 8 * 1.10 / (2 * 4), abs=0.02)
    assert ran["metrics"]["tokens_per_s"] == 2048


@pytest.mark.parametrize(
    "block, message",
    [
        ("{preset: gpt2, tp: many}", "model.tp:"),
        ("{preset: gpt2, layer: 2}", 'Did you mean "layers"?'),
        ("{layers: 2}", "the model needs hidden"),
        ("absent.json", "absent.json"),
    ],
)
def test_a_faulty_block_starts_nothing(project, block, message):
    project.experiment(f"run: touch ran\nmodel: {block}\n")
    error = project.run(status=2).err
    assert "experiment.yaml:2" in error and message in error
    assert not (project.folder / "ran").exists()
