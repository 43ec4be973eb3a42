import pytest

from backends.suite import BackendSuite, Place


class TestLocal(BackendSuite):
    @pytest.fixture
    def place(self, project):
        project.write("cluster.yaml", "local: 2")
        return Place(project)
