"""A request for a controller whose copy of the code has another path."""

from muster.app.remote.relocation import relocated
from muster.app.request import RunRequest
from muster.config.experiment import Experiment


def moved_run(project, **keys):
    project.write("src/lib.py", "")
    project.write("data/ignored.bin", "")
    manifest = Experiment(project.experiment(**keys)).resolve()
    there = relocated(RunRequest(manifest), "/copy").manifest
    assert there.source == "/copy/experiment.yaml"
    return there.runs[0]


def variables(run):
    return {change.name: change.value for layer in run.environment for change in layer.env}


def test_paths_move_and_other_text_stays(project):
    here = str(project.folder)
    run = moved_run(
        project,
        cluster={"slurm": {"login": "head"}},
        run=f"{here}/train.sh",
        setup=f"{here}/setup.sh",
        params={"note": here},
        venv="./env",
        env={"PYTHONPATH": {"prepend": "./src"}, "OTHER": f"{here}-old"},
        metrics={"size": f"{here}/out (\\d+)"},
        inputs={"add": [f"{here}/data", "src", "/data"], "ignore": [f"{here}/x"]},
        before=[{"run": "true", "once": True, "inputs": [f"{here}/src"]}],
    )
    assert (run.workdir, run.environment[1].venv) == ("/copy", "/copy/env")
    assert variables(run) == {"PYTHONPATH": "/copy/src", "OTHER": f"{here}-old"}
    assert run.inputs.add == ("/copy/data", "src", "/data")
    assert run.before[0].inputs == ("/copy/src",)
    texts = run.command, run.environment[1].setup, run.params["note"], run.metrics[0].pattern
    assert all(text.startswith(here) for text in (*texts, *run.inputs.ignore))


def test_on_ssh_hosts_only_what_is_synced_moves(project):
    paths = {"PYTHONPATH": {"prepend": "./src"}, "DATA": {"prepend": "./data"}}
    keys = {"cluster": {"hosts": "n1"}, "run": "true", "env": paths}
    run = moved_run(project, **keys, sync=["src"])
    assert variables(run) == {"PYTHONPATH": "/copy/src", "DATA": f"{project.folder}/data"}
    assert run.sync.root == "/copy"
    run = moved_run(project, **keys)
    assert variables(run)["PYTHONPATH"] == f"{project.folder}/src"
    assert run.workdir == str(project.folder)
