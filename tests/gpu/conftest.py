import os

import pytest


@pytest.fixture(autouse=True)
def gpu():
    """Only on request, since these tests fill a GPU that may be somebody else's."""
    if not os.environ.get("MUSTER_TEST_GPU"):
        pytest.skip("set $MUSTER_TEST_GPU to use the first NVIDIA GPU, which must be idle")
