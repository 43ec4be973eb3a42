"""The experiment's `sync:` on local nodes, and the commands' bad input."""

import pytest
from click.testing import CliRunner

from lab.engines import image_archive
from lab.machine import wait_for
from muster.cli.main import main
from project import finish


def test_a_job_keeps_its_code_while_another_runs_a_newer_version(project):
    project.write("lib/word.py", "print('old')")
    project.write("lib/gone.py", "")
    project.write("env/pyvenv.cfg", "")
    gate = project.folder.parent / f"{project.folder.name}-gate"
    project.experiment(
        sync=True,
        params={"gate": str(gate)},
        env={"PYTHONPATH": {"prepend": "./lib"}},
        run="pwd; until [ -e {{ gate }} ]; do sleep 0.05; done; python -Bm word; echo */*.py env*",
        cluster={"local": 1, "storage": str(gate) + "-storage"},
    )
    first = project.start("run", "experiment.yaml", "--json")
    wait_for(
        lambda: any(
            log.read_text() for log in gate.parent.glob(f"{project.folder.name}/**/rank-0.log")
        )
    )
    project.write("lib/word.py", "print('newer')")
    (project.folder / "lib/gone.py").unlink()

    def lines(*flags):
        (run,) = project.run("--set", "gate=/", "--json", *flags).runs
        return (
            next(project.folder.glob(f"*/**/runs/{run['id']}/*/rank-0.log"))
            .read_text()
            .splitlines()
        )

    second = lines("--out", "elsewhere")
    gate.touch()
    (run,) = finish(first).runs
    folder, *said = project.log(run["id"]).read_text().splitlines()
    assert said == ["old", "lib/gone.py lib/word.py env*"]
    assert second[0] != folder and second[1:] == ["newer", "lib/word.py env*"]

    assert folder.rpartition("-")[0] in project.run("--dry-run").out
    assert "lib/gone.py (gone), lib/word.py" in project.run().err
    assert project.log(run["id"]).read_text().splitlines()[1:] == second[1:]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("sync absent -w n1", "absent does not exist"),
        ("sync /dev/null -w n1", "neither a file nor a folder"),
        ("sync . n1:/data -w n1", "name hosts with -w"),
        ("sync .", "no hosts are named"),
        ("image build . -t x -w n1", "has no Dockerfile"),
        ("image build . -f notes.tar -t Big -w n1", "lower case"),
        ("image build . -f notes.tar -t x --build-arg NOT_SET_ANYWHERE -w n1", "is not set here"),
        ("image copy absent.sif -w n1", "absent.sif does not exist"),
        ("image copy notes.tar -w n1", "no tar file"),
        ("image copy cut.tar -w n1", "unexpected end of data"),
        ("image copy other:1 --from whole.tar -w n1", "holds x:1, and not other:1"),
        ("image copy x n1", "Name hosts with -w"),
        ("compose up -w n1", "has no compose.yaml"),
        ("compose up -f absent.yaml -w n1", "absent.yaml does not exist"),
    ],
)
def test_bad_input_is_explained_before_any_host_is_touched(project, monkeypatch, words, message):
    project.write("notes.tar", "not an archive")
    archive = project.write("whole.tar", image_archive("x:1")[1])
    project.write("cut.tar", archive.read_bytes()[:100_000])
    monkeypatch.chdir(project.folder)
    monkeypatch.delenv("MUSTER_CLUSTER", raising=False)
    monkeypatch.setattr("muster.cli.main._prepare_process", lambda: None)
    monkeypatch.setattr("muster.fleet.fleet.Fleet.connect", lambda *_: pytest.fail("connected"))
    result = CliRunner().invoke(main, words.split())
    assert result.exit_code == 2 and message in result.output
