"""What `import muster` offers."""

import pytest

import muster


@pytest.mark.parametrize("name", muster.__all__)
def test_each_name_is_there(name):
    assert getattr(muster, name) and name in dir(muster)


def test_all_can_be_imported_at_once():
    names = {}
    exec("from muster import *", names)
    assert issubclass(names["InputError"], names["MusterError"])
