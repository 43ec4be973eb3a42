"""The flags for devices that the lab lacks, against each runtime's documentation."""

import shlex

import pytest

from muster import backends, dry_run
from muster.core.cluster import Host
from muster.core.container import Container, Mount
from muster.core.errors import InputError
from muster.core.manifest import Run
from muster.launch.build import build_job
from muster.launch.placement import NodeContext, Placement, RuntimeFacts

RDMA, AMD = ("/dev/infiniband",), ("/dev/kfd", "/dev/dri")


def words(container=None, **facts):
    engine = RuntimeFacts(user="5:6", home="/h", **facts)
    site = NodeContext(Host("a", "a"), "/r/work", "/r/attempt-0", "/w.zip", engine=engine)
    run = Run("id", "true", "/code", container=container or Container("job:1"))
    job = build_job(
        run, Placement((site,), "192.0.2.1", "1", allocation=backends.named("slurm").allocation())
    )
    found = shlex.split(job.nodes[0].launcher.argv[-1])
    assert "--privileged" not in found
    return found


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({"vendor": "nvidia"}, "--gpus=all --network=host --ipc=host --user=5:6"),
        ({"vendor": "nvidia", "gpus": "2,3"}, '--gpus="device=2,3"'),
        ({"vendor": "nvidia", "runtime": "podman"}, "--device=nvidia.com/gpu=all"),
        (
            {"vendor": "amd", "devices": AMD, "groups": (44, 109)},
            "--device=/dev/kfd --device=/dev/dri --group-add=44 --group-add=109",
        ),
        (
            {"vendor": "amd", "runtime": "podman", "rootless": True, "groups": (109,)},
            "--group-add=keep-groups --userns=keep-id",
        ),
        ({"vendor": "gaudi"}, "--runtime=habana --env=HABANA_VISIBLE_DEVICES=all"),
        ({"vendor": "gaudi", "gpus": "2,3"}, "--env=HABANA_VISIBLE_DEVICES=2,3"),
        (
            {"devices": RDMA, "memlock": -1},
            "--device=/dev/infiniband --cap-add=IPC_LOCK --ulimit=memlock=-1:-1",
        ),
        ({"vendor": "nvidia", "runtime": "apptainer"}, "--nv --cleanenv docker://job:1"),
        ({"vendor": "amd", "runtime": "singularity"}, "singularity --rocm"),
        ({"vendor": "gaudi", "runtime": "apptainer"}, "--intel-hpu"),
    ],
)
def test_devices(facts, expected):
    assert set(expected.split()) <= set(words(**facts))


def test_an_option_replaces_the_flag_of_its_kind():
    options = "--gpus", "1", "--shm-size=8g", "--network=none", "--ulimit", "memlock=9"
    found = words(Container("job:1", options=options), vendor="nvidia", memlock=-1)
    assert found[-7:] == [*options, "job:1"]
    assert not {"--gpus=all", "--ipc=host", "--network=host", "--ulimit=memlock=-1:-1"} & set(found)


def test_a_program_after_no_python_may_be_python():
    run = Run("id", "--no-python python3 -m train", "/code", launcher="torchrun")
    site = NodeContext(Host("a", "a"), "/r/work", "/r/attempt-0", "/w.zip")
    (rank,) = build_job(run, Placement((site,), "192.0.2.1", "1")).nodes[0].processes
    assert rank.argv[-1].endswith("; python3 -m train")


def test_pyxis():
    container = Container("images.example.org/team/job:1", mounts=(Mount("/data", "/d", True),))
    found = words(container, runtime="pyxis", devices=RDMA)
    assert "--container-image=images.example.org#team/job:1" in found
    (mounts,) = (word.partition("=")[2] for word in found if word.startswith("--container-mounts="))
    wanted = {"/data:/d:ro", "/code:/code", "/r/work:/r/work", "/dev/infiniband:/dev/infiniband"}
    assert wanted <= set(mounts.split(","))


@pytest.mark.parametrize(
    ("container", "said"),
    [
        ("{image: a, name: b}", "either `image`"),
        ("{name: b, mounts: [/data]}", "cannot take `mounts`"),
        ("{image: a.sif, runtime: docker}", "not from a file"),
        ("{image: a.sif, user: root}", "Leave out `user`"),
        ("a.sqsh", "no `slurm`"),
        ("{image: a, mounts: ['/a:b']}", 'begin with "/"'),
        ("{image: '--privileged'}", "not a valid image"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, container, said):
    file = tmp_path / "experiment.yaml"
    file.write_text(f"run: ls\ncontainer: {container}\n")
    with pytest.raises(InputError, match=f"experiment.yaml:2.*{said}"):
        dry_run(file, out=tmp_path / "out")
