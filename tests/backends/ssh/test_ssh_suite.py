import pytest

from backends.suite import BackendSuite, Place


class TestSsh(BackendSuite):
    @pytest.fixture
    def place(self, unshared):
        unshared.write("cluster.yaml", "hosts: n[1-2]")
        return Place(unshared)
