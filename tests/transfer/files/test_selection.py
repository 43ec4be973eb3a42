"""What stays behind, with git itself as the judge."""

import codecs
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from muster.transfer.files.listing import list_source

FILES = ("a.py", "a.pyc", "b c", "#x", "d/a.py", "d/b.log", "d/e/a.pyc", "d/e/d", "e/f/b.log")
PIECES = ["a.py", "*.py?", "*", "**", "d", "e", "f", "b\\ c", "\\#x", "[a-b].*", "[!a]*", "*.log"]
PATTERNS = st.builds(
    lambda lead, pieces, end: lead + "/".join(pieces) + end,
    st.sampled_from(["", "", "!", "/", "!/"]),
    st.lists(st.sampled_from(PIECES), min_size=1, max_size=3),
    st.sampled_from(["", "", "/", " "]),
)


def git(folder, *words):
    argv = ["git", "-c", "core.excludesFile=/dev/null", "-C", folder, *words]
    return subprocess.run(argv, check=True, capture_output=True, text=True).stdout


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    touch(folder, *FILES)
    git(folder, "init", "-q")
    git(folder, "add", "d/e/a.pyc")
    return folder


@settings(max_examples=80)
@given(st.lists(PATTERNS, max_size=4), st.lists(PATTERNS, max_size=2))
def test_it_takes_what_git_would(repository, top, inner):
    (repository / ".gitignore").write_text("\n".join(top))
    (repository / "d/.gitignore").write_text("\n".join(inner))
    expected = git(repository, "ls-files", "-zco", "--exclude-standard").split("\0")[:-1]
    assert sorted(list_source(repository).paths) == sorted(expected)


@pytest.mark.parametrize(
    "saved", [b"x\r\n*.log\r\n", codecs.BOM_UTF8 + b"*.log", "*.log".encode("utf-16")]
)
def test_gitignore_works_however_it_was_saved_and_without_git(tmp_path, saved):
    touch(tmp_path, "a.py", "b.log")
    (tmp_path / ".gitignore").write_bytes(saved)
    assert list_source(tmp_path).paths == [".gitignore", "a.py"]


def test_results_stay_behind_but_a_data_set_goes_whole(tmp_path):
    touch(tmp_path, "results/x/results.csv", "pkg/results/a.py", "data/results/b", "data/c.bin")
    (tmp_path / ".gitignore").write_text("data\n*.bin")
    git(tmp_path, "init", "-q")
    assert list_source(tmp_path).paths == [".gitignore", "pkg/results/a.py"]
    assert list_source(tmp_path / "data").paths == ["c.bin", "results/b"]
    assert list_source(tmp_path / "data", skip=["*.bin"]).paths == ["results/b"]
    assert "results/x/results.csv" in list_source(tmp_path, everything=True).paths
