import pytest

from backends.suite import Place, SchedulerSuite
from project import finish


class TestSlurm(SchedulerSuite):
    @pytest.fixture
    def place(self, slurm, site):
        def in_job(*arguments, status=0):
            return finish(slurm.salloc("-N2", *arguments, cwd=site.folder), status)

        return Place(site, in_job=in_job)
