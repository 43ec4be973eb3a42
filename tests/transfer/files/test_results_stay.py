"""`sync --delete` never takes run folders, checkpoints or results."""

import pytest


@pytest.fixture
def dest(project, tmp_path_factory):
    """With a file that the source has lost."""
    dest = tmp_path_factory.mktemp("dest")
    (dest / "old.py").touch()
    project.write("code/train.py", "")
    return dest


def train(project, storage):
    project.write("cluster.yaml", f"{{local: 1, storage: {storage}}}")
    project.experiment(run="touch $MUSTER_RUN_DIR/checkpoint")
    project.run()
    (checkpoint,) = storage.rglob("checkpoint")
    return checkpoint


def sync(project, dest, *flags, status=0):
    return project.muster("sync", "code", dest, "--delete", *flags, status=status)


@pytest.mark.parametrize("place", [".", "storage", "deep/down/storage"])
@pytest.mark.parametrize("kind", ["code", "data"])
def test_storage_in_dest_stays_even_if_the_cluster_file_does_not_name_it(
    project, dest, place, kind
):
    checkpoint = train(project, dest / place)
    project.write("cluster.yaml", "local: 1")
    if kind == "code":
        project.write("code/.gitignore", "")
    (dest / "deep").mkdir(exist_ok=True)
    (dest / "deep/junk").touch()
    assert "kept as results or storage" in sync(project, dest).out
    assert checkpoint.exists() and (dest / place / ".muster").is_dir()
    assert not (dest / "old.py").exists() and not (dest / "deep/junk").exists()


@pytest.mark.parametrize("up", [0, 1, 2])
def test_a_dest_that_is_a_run_folder_or_holds_them_loses_none(project, dest, up):
    checkpoint = train(project, dest)
    sync(project, checkpoint.parents[up], "--all")
    assert checkpoint.exists()


def test_other_folders_in_storage_are_mirrored(project, dest):
    project.write("cluster.yaml", f"{{local: 1, storage: {dest.parent}}}")
    sync(project, dest)
    assert [path.name for path in dest.iterdir()] == ["train.py"]


def test_the_named_storage_stays_with_no_mark_and_behind_a_link(project, dest, tmp_path_factory):
    (dest / "own/mine").mkdir(parents=True)
    (dest / "link").symlink_to(tmp_path_factory.mktemp("scratch"))
    project.write("cluster.yaml", f"{{local: 1, storage: {dest}/link/me}}")
    assert sync(project, dest, "--dry-run", "--json").json["hosts"]["local0"]["kept"] == ["link"]
    project.write("cluster.yaml", f"{{local: 1, storage: {dest}/own}}")
    sync(project, dest)
    assert (dest / "own/mine").is_dir()


def test_a_results_folder_stays_also_with_all(project, dest):
    project.write("cluster.yaml", "local: 1")
    project.experiment(run="true")
    project.run("--out", dest / "out/a")
    before = sorted((dest / "out").rglob("*"))
    project.write("code/out/a/note", "")
    sync(project, dest, "--all")
    sync(project, dest / "out/a")
    assert set(before) < set((dest / "out").rglob("*"))


def test_a_file_does_not_take_the_place_of_storage(project, dest):
    checkpoint = train(project, dest / "data/storage")
    project.write("code/data", "")
    assert "with results in it" in sync(project, dest, status=1).text
    assert checkpoint.exists()
