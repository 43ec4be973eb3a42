import pytest

from muster.api.arguments import node_path


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("~", "~"),
        ("~/", "~/"),
        ("~//a/./b/../c", "~/a/c"),
        ("~/a/..", "~"),
        ("~/../shared", "~/../shared"),
        ("~/a/../../shared/", "~/../shared/"),
        ("/a/../b", "/b"),
    ],
)
def test_a_destination_that_begins_at_home_still_does(typed, meant):
    assert node_path(typed) == meant


def test_so_does_a_path_in_a_file(project):
    project.write("e.yaml", "run: pwd\nworkdir: ~/../shared/./code\n")
    assert "~/../shared/code" in project.muster("run", "e.yaml", "--dry-run", "--json").out
