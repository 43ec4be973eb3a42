"""Batch scripts, node lists and Slurm's words, with no cluster."""

import json
import shutil
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import muster
from lab.slurm import need_slurm
from muster import backends
from muster.app.batch import endings
from muster.core import hostlist
from muster.core.cluster import Cluster

SLURM = backends.scheduler_of(Cluster((), config={"partition": "main"}, backend="slurm"))


def scripts(project, out=None, **keys):
    file = project.experiment(**{"run": "true", "cluster": {"slurm": {}}} | keys)
    return [one.text for one in muster.dry_run(file, out=out or project.out).scripts()]


def directives(text):
    return [line.removeprefix("#SBATCH ") for line in text.splitlines() if "#SBATCH" in line]


def test_the_script_is_short_and_passes_shellcheck(project):
    need_slurm()
    asked = {"partition": "gpu", "account": "proj", "qos": "high", "time": "90m", "memory": "1.5G"}
    asked |= {"gpus_per_node": "h100:4", "cpus_per_node": 32, "signal": "USR1@5m"}
    asked["options"] = ["--exclusive", "-C a100", "--comment 'a \"b\" #c'"]
    (text,) = scripts(project, project.folder / "it's $here", nodes=3, spares=1, slurm=asked)
    assert set(directives(text)) >= {
        *("--nodes=4", "--no-kill", "--partition=gpu", "--account=proj", "--qos=high"),
        *("--time=01:30:00", "--mem=1536M", "--gpus-per-node=h100:4", "--cpus-per-task=32"),
        *("--signal=B:USR1@300", "--exclusive", "-Ca100", r'--comment="a \"b\" #c"'),
    }
    assert len(text.splitlines()) < 30
    checked = subprocess.run(["shellcheck", "-"], input=text, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


@pytest.mark.parametrize(
    "keys, nodes",
    [
        ({"sweep": {"nodes": [1, 4], "x": [1, 2]}}, [4, 1]),
        ({"sweep": {"x": [1, 2]}, "parallel": True}, [1, 1]),
    ],
)
def test_only_runs_of_one_size_share_a_job(project, keys, nodes):
    found = [directives(text)[1] for text in scripts(project, run="echo {{ x }}", **keys)]
    assert found == [f"--nodes={number}" for number in nodes]


@pytest.mark.parametrize("break_", ["\n", "\r", "\u2028"])
@pytest.mark.parametrize(
    "key", ["partition", "account", "qos", "time", "memory", "gpus_per_node", "signal", "options"]
)
def test_no_value_adds_a_directive(project, key, break_):
    value = f"{'--comment=' if key == 'options' else ''}1{break_}#SBATCH --nodes=99"
    file = project.write("e.yaml", json.dumps({"run": "true", "slurm": {key: value}}))
    with pytest.raises(muster.InputError):
        muster.dry_run(file, out=project.out).scripts()


def test_no_path_or_name_adds_a_directive(project):
    added = "x\n#SBATCH --nodes=99\n"
    with pytest.raises(muster.InputError, match="control character"):
        scripts(project, project.folder / added)
    assert directives(scripts(project, name="a --nodes=99")[0])[0] == "--job-name=a_--nodes_99"
    with pytest.raises(muster.InputError, match="Set `nodes`"):
        scripts(project, slurm={"options": ["--exclusive -N 99"]})


def test_a_dry_run_for_a_login_node_writes_nothing(project):
    (text,) = scripts(project, slurm={"login": "login.example.org"})
    assert "<folder on login.example.org>" in text and not project.out.exists()


def test_a_machine_without_slurm_says_so(project, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    with pytest.raises(muster.InputError, match=r"no sbatch.*login"):
        muster.run(project.experiment(run="true", cluster={"slurm": {}}), out=project.out)


@st.composite
def node_lists(draw):
    def span():
        first, width = draw(st.integers(0, 110)), draw(st.integers(1, 3))
        last = first + draw(st.integers(0, 3))
        return f"{first:0{width}}" + (f"-{last:0{width}}" if last > first else "")

    def item():
        words = draw(
            st.lists(st.sampled_from(["gpu-a", "rack", "n", "x_"]), min_size=1, max_size=2)
        )
        spans = (",".join(span() for _ in range(draw(st.integers(1, 3)))) for _ in words)
        return "".join(f"{word}[{body}]" for word, body in zip(words, spans, strict=True))

    return ",".join(item() if draw(st.booleans()) else "login-1" for _ in range(3))


@pytest.fixture(scope="module")
def scontrol(tmp_path_factory):
    """It needs a configuration for this, but no controller."""
    need_slurm()
    conf = tmp_path_factory.mktemp("slurm") / "slurm.conf"
    conf.write_text("ClusterName=none\nSlurmctldHost=localhost\n")
    argv, env = [shutil.which("scontrol"), "show", "hostnames"], {"SLURM_CONF": str(conf)}
    return lambda text: subprocess.check_output([*argv, text], env=env, text=True).split()


@settings(max_examples=60)
@given(text=st.just("gpu-a[01-03,07],rack[1-2]n[08-10]") | node_lists())
def test_node_lists_expand_as_scontrol_expands_them(scontrol, text):
    names = hostlist.expand(text)
    assert names == scontrol(text) == scontrol(hostlist.fold(names))


@pytest.mark.parametrize(
    "why, status, cause",
    [
        (" DUE TO TIME LIMIT", "timeout", "timeout"),
        (" DUE TO PREEMPTION", "failed", "preempted"),
        (" DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS", "failed", "host-lost"),
        (" ***\nslurmstepd: error: Detected 1 oom_kill event in", "failed", "out-of-memory"),
        ("", "cancelled", None),
    ],
)
def test_the_log_alone_tells_how_a_forgotten_job_ended(why, status, cause):
    log = f"slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025-01-01T00:00:00{why} ***\n"
    found, failure = endings.meaning(SLURM, "7", SLURM.state_in_log(log), log)
    assert (found, failure and failure.cause) == (status, cause)


def stand_in(project, monkeypatch, **answers):
    for name in ("sbatch", "squeue", "sacct", "scancel", "scontrol", *answers):
        project.write(f"bin/{name}", f"#!/bin/sh\n{answers.get(name, '')}\n", 0o755)
    monkeypatch.setenv("PATH", str(project.folder / "bin"), prepend=":")


def test_accounting_tells_how_a_forgotten_job_ended(project, monkeypatch):
    """Scripts stand in for a site that has accounting, and has dropped the job from its queue."""
    stand_in(project, monkeypatch, sbatch="echo 41", sacct="echo '41|OUT_OF_MEMORY'")
    state = muster.detach(project.experiment(run="true", cluster={"slurm": {}}), out=project.out)
    assert (state.runs[0].status, state.runs[0].failure.cause) == ("failed", "out-of-memory")


def test_the_shell_s_variables_do_not_beat_a_short_option(project, monkeypatch):
    stand_in(project, monkeypatch, sbatch='echo "41$SBATCH_CONSTRAINT"')
    monkeypatch.setenv("SBATCH_CONSTRAINT", "v100")
    assert SLURM.submit(project.write("job", "#SBATCH -Ca100"), {}, None, print) == "41"


def test_nothing_is_submitted_after_a_cancel_during_a_login_step(project, monkeypatch):
    stand_in(project, monkeypatch, sbatch="echo 41")
    step = {"run": f"{sys.executable} -m muster cancel {project.out}", "on": "login"}
    file = project.experiment(run="true", cluster={"slurm": {}}, before=[step])
    assert muster.run(file, out=project.out).runs[0].status == "cancelled"
    assert not list(project.out.rglob("job-41"))


def test_a_script_that_is_submitted_by_hand_does_the_login_steps_itself(project):
    step = {"run": "true", "on": "login"}
    file = project.experiment(run="true", cluster={"slurm": {}}, before=[step])
    assert not muster.dry_run(file, out=project.out).request.manifest.login_steps_done
