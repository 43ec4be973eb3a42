"""The flags for devices that the lab lacks, against each runtime's documentation."""

import shlex
import subprocess

import pytest

from muster import backends, dry_run
from muster.agent.job import containers
from muster.core.cluster import Host
from muster.core.container import Container, Mount
from muster.core.environment import EnvChange, Environment
from muster.core.errors import InputError
from muster.core.manifest import Run
from muster.launch.build import build_job
from muster.launch.placement import NodeContext, Placement, RuntimeFacts

RDMA, AMD = ("/dev/infiniband",), ("/dev/kfd", "/dev/dri")


def shell(script):
    return subprocess.check_output(["sh", "-c", script], text=True).strip()


def job_of(container=None, environment=(), **facts):
    engine = RuntimeFacts(user="5:6", home="/h", **facts)
    site = NodeContext(Host("a", "a"), "/r/work", "/r/attempt-0", "/w.zip", engine=engine)
    run = Run(
        "id", "true", "/code", container=container or Container("job:1"), environment=environment
    )
    return build_job(
        run, Placement((site,), "192.0.2.1", "1", allocation=backends.named("slurm").allocation())
    )


def words(container=None, **facts):
    found = shlex.split(job_of(container, **facts).nodes[0].launcher.argv[-1])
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
        (
            {"vendor": "gaudi"},
            "--runtime=habana --env=HABANA_VISIBLE_DEVICES=all --cap-add=sys_nice",
        ),
        ({"vendor": "gaudi", "gpus": "2,3"}, "--env=HABANA_VISIBLE_DEVICES=2,3"),
        (
            {"devices": RDMA, "memlock": -1},
            "--device=/dev/infiniband --cap-add=IPC_LOCK --ulimit=memlock=-1:-1",
        ),
        ({"vendor": "nvidia", "runtime": "apptainer"}, "--nv --cleanenv docker://job:1"),
        ({"runtime": "podman"}, "--pids-limit=-1"),
        ({"vendor": "nvidia", "runtime": "podman-hpc"}, "podman-hpc --gpu --pids-limit=-1"),
        ({"devices": ("/dev/cxi0",)}, "--device=/dev/cxi0 --cap-add=IPC_LOCK"),
    ],
)
def test_devices(facts, expected):
    assert set(expected.split()) <= set(words(**facts))


def test_an_option_replaces_the_flag_of_its_kind():
    options = "--gpus", "1", "--shm-size=8g", "--network=none", "--ulimit", "memlock=9"
    found = words(Container("job:1", options=options), vendor="nvidia", memlock=-1)
    assert found[-7:] == [*options, "job:1"]
    assert not {"--gpus=all", "--ipc=host", "--network=host", "--ulimit=memlock=-1:-1"} & set(found)


def test_apptainer_keeps_the_host_s_gpu_libraries_out():
    for vendor in ("amd", "gaudi"):
        assert not {"--rocm", "--intel-hpu"} & set(words(vendor=vendor, runtime="apptainer"))
    contained = Container("job:1", options=("--containall",))
    assert "--rocm" in words(contained, vendor="amd", runtime="singularity")


def test_the_fabric_s_devices_are_found(tmp_path):
    imex = "nvidia-caps-imex-channels"
    names = ["cxi0", "cxi1", "kdreg2", "gdrdrv", f"{imex}/channel3"]
    (tmp_path / "dev" / imex).mkdir(parents=True)
    (tmp_path / "dev" / imex / "channel0").symlink_to("cannot-be-opened")
    for name in [*names, "cxi_sbl", "null"]:
        (tmp_path / "dev" / name).touch()
    assert containers.devices(str(tmp_path)) == [f"/dev/{name}" for name in names]


@pytest.mark.parametrize(
    ("options", "raised"), [((), True), (("--ulimit", "nofile=1024:2000"), False)]
)
def test_docker_s_1024_open_files_are_raised(options, raised):
    text = job_of(Container("job:1", options=options)).nodes[0].launcher.input
    before = text.partition("\n")[2].partition("exec 8<>")[0]
    limit = shell(f"ulimit -Sn 1024; ulimit -Hn 2000\n{before}\nulimit -Sn")
    assert limit == ("2000" if raised else "1024")


@pytest.mark.parametrize(
    ("image", "flag"),
    [
        ("docker.io/team/job:1", "--container-image=team/job:1"),
        ("docker://docker.io#library/job", "--container-image=library/job"),
        ("localhost/job", "--container-image=localhost#job"),
        ("/a.b/job.sqsh", "--container-image=/a.b/job.sqsh"),
        ("/a/job.toml", "--environment=/a/job.toml"),
    ],
)
def test_pyxis_names(image, flag):
    assert flag in words(Container(image), runtime="pyxis")


def test_enroot_s_hooks_get_their_variables(tmp_path):
    def seen(layer, in_the_image=""):
        programs = {"srun": "env", "unsquashfs": f"echo {in_the_image}"}
        for name, text in programs.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
            (tmp_path / name).chmod(0o755)
        job = job_of(Container("/job.sqsh"), (layer,), runtime="pyxis", vendor="nvidia")
        srun = job.nodes[0].launcher
        env = srun.env | {"PATH": f"{tmp_path}:/usr/bin:/bin", "HOME": str(tmp_path)}
        lines = subprocess.check_output(srun.argv, env=env, text=True).splitlines()
        return {x for x in lines if x.startswith(("NVIDIA_", "MELLANOX_", "SLURM_NET", "OTHER"))}

    gpus, abilities = "NVIDIA_VISIBLE_DEVICES", "NVIDIA_DRIVER_CAPABILITIES"
    assert seen(Environment()) == {f"{gpus}=all", f"{abilities}=compute,utility,video"}
    env = EnvChange(gpus, "set", "void"), EnvChange("SLURM_NETWORK", "set", "a 'b' $c")
    layer = Environment("export MELLANOX_VISIBLE_DEVICES=all OTHER=1", env=env)
    expected = {f"{gpus}=void", "SLURM_NETWORK=a 'b' $c", "MELLANOX_VISIBLE_DEVICES=all"}
    assert seen(layer, f"{abilities}=graphics") == expected
    assert seen(Environment(defaults=False)) == set()
    assert seen(Environment(env=(EnvChange(abilities, "unset"),))) == {f"{gpus}=all"}
    assert f"{gpus}=all" in seen(Environment(), f"'# {gpus}=void'")


def test_a_node_s_command_under_pyxis_gets_no_rank_of_pyxis_step():
    site = NodeContext(Host("a", "a"), "/r", "/r", "/w.zip", engine=RuntimeFacts("pyxis"))
    run = Run("id", "echo ${RANK-}${WORLD_SIZE-}", "/", "node", container=Container("/job.sqsh"))
    placement = Placement((site,), "a", "1", allocation=backends.named("slurm").allocation())
    (one,) = build_job(run, placement, only=[0]).nodes[0].processes
    assert (
        subprocess.check_output(one.argv, env=one.env | {"RANK": "3", "WORLD_SIZE": "4"}) == b"\n"
    )


@pytest.mark.parametrize(
    ("runtime", "in_the_image", "expected"),
    [
        ("apptainer", "Open MPI", "pmix"),
        ("apptainer", "HYDRA", "pmi2"),
        ("apptainer", "Cray", "cray_shasta"),
        ("pyxis", "", "pmix"),
    ],
)
def test_srun_s_mpi_suits_the_image(tmp_path, runtime, in_the_image, expected):
    programs = {"srun": 'echo pmix "$@"', "apptainer": f"echo {in_the_image}", "mpirun": "exit 1"}
    for name, text in (programs | {"scontrol": "echo MpiDefault = cray_shasta"}).items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    site = NodeContext(Host("a", "a"), "/r", "/r", "/w.zip", engine=RuntimeFacts(runtime))
    run = Run("id", "true", "/", "mpi", container=Container("/image"))
    placement = Placement((site,), "a", "1", allocation=backends.named("slurm").allocation())
    srun = build_job(run, placement).nodes[0].launcher
    env = srun.env | {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    assert f"--mpi={expected}" in subprocess.check_output(srun.argv, env=env, text=True).split()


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
