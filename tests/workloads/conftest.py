import pytest

from workloads.ranks import keeping_ranks


@pytest.fixture(scope="module", autouse=True)
def _ranks_last_for_a_file():
    with keeping_ranks():
        yield
