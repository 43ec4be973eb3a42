"""`muster init`, and MINT's config.properties."""

import pytest

from muster.config.cluster import HostChoice, load_cluster
from muster.config.environment import EnvironmentBuilder
from muster.config.mint import read_mint
from muster.config.prepare import build_prepare
from muster.core.errors import InputError

MINT = """\
HOSTFILE=hostfile
DOCKER_DIR=docker
BASE_IMAGE=registry.example.org/gaudi/pytorch:2.6
DATASET_DIR=data sets
"""


def test_what_init_writes_runs_and_is_never_overwritten(project):
    project.write("given.yaml", "local: 2")
    assert "local[0-1]: " in project.muster("init", "-c", "given.yaml").out
    assert "muster_workloads.gpt" in project.run("--dry-run").out
    project.write("experiment.yaml", "mine")
    assert "--force" in project.muster("init", status=2).err
    assert "--force" in project.muster("init", "--example", "demo", status=2).err
    assert (project.folder / "experiment.yaml").read_text() == "mine"


def test_an_unknown_example_names_the_nearest(project):
    assert 'Did you mean "demo"?' in project.muster("init", "--example", "dem", status=2).err


def test_a_login_node_gets_slurms_default_partition(project):
    project.write("bin/sinfo", "#!/bin/sh\nprintf 'cpu\\ngpu*\\n'\n", 0o755)
    project.muster("init", env={"PATH": f"{project.folder}/bin:/usr/bin:/bin"})
    assert "slurm: {partition: gpu}" in (project.folder / "cluster.yaml").read_text()


@pytest.mark.parametrize(
    "content",
    [
        MINT.replace("\n", "\r\n").encode("utf-8-sig"),
        MINT.encode("utf-16"),
        b"# ours\n\n[mint]\n" + MINT.replace("=", " = ").replace("data ", "data\\ ").encode(),
        "".join(
            f'export {line}"  # why\n' for line in MINT.replace("=", '="').splitlines()
        ).encode(),
        b"TAG: 2.6\n" + MINT.replace(":2.6", ":${TAG}").lower().replace("tag", "TAG").encode(),
    ],
)
def test_mints_file_reads_the_same_however_it_was_saved(project, content):
    expected = read_mint(project.write("plain", MINT))
    mint = read_mint(project.write("config.properties", content))
    assert mint.dataset_dir == project.folder / "data sets"
    assert vars(mint) | {"warnings": ()} == vars(expected) | {"warnings": ()}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("HOSTFILE=a\nnonsense", ":2: cannot read"),
        ("HOSTFILE=$(pwd)/a", ":1: cannot work out"),
        ("HOSTFILE=<path to hostfile>", ":1: cannot work out"),
        ("HOSTFILE=$NO_SUCH_VARIABLE/a", "NO_SUCH_VARIABLE is not set"),
        ("BASE_IMAGE=--privileged", "not an image's name"),
        ("", "sets none of"),
    ],
)
def test_what_mints_file_does_not_say_is_not_guessed(project, text, said):
    with pytest.raises(InputError, match=said):
        read_mint(project.write("config.properties", text))


def test_probed_hosts_run_the_first_experiment(admin):
    (admin.folder / "cluster.yaml").unlink()
    assert "n[1-3]: no accelerator" in admin.muster("init", "-w", "n[1-3]").out
    assert "\nhosts: n[1-3]\n" in (admin.folder / "cluster.yaml").read_text()
    (run,) = admin.run("--json", "--set", "steps=2", "--set", "nodes=1").runs
    assert run["metrics"]["step"] > 0


def test_mints_file_becomes_a_cluster_even_with_a_host_down(admin, hosts):
    admin.write("mint/config.properties", MINT + "DATASETS=x\n")
    admin.write("mint/hostfile", f"{hosts[1].address}\n{hosts[0].address}\nn3 port=2\n")
    done = admin.muster("init", "--from", "mint/config.properties", "--force", status=1)
    assert "n3 is unreachable" in done.err
    assert "DATASETS is left out" in done.err

    loaded = load_cluster(HostChoice(cluster=admin.folder / "cluster.yaml"), EnvironmentBuilder())
    assert [host.name for host in loaded.cluster.hosts] == [
        hosts[1].address,
        hosts[0].address,
        "n3",
    ]
    prepare = build_prepare(loaded.keys.prepare)
    assert prepare.images == ("registry.example.org/gaudi/pytorch:2.6",)
    assert [folder.src for folder in prepare.sync] == [
        f"{admin.folder}/mint/{name}" for name in ("docker", "data sets")
    ]
    assert (prepare.hugepages, prepare.compose) == ("15000", True)
    assert "pytorch:2.6" in admin.run("--dry-run").out
