"""A job on more nodes than may log in at once, or than a lab could hold."""

import sys

import pytest

from lab.simulated import log_text, run_job


@pytest.mark.skipif(sys.platform != "linux", reason="the simulator needs /proc")
def test_every_log_of_a_hundred_nodes_comes_back_whole(tmp_path):
    measured = run_job(tmp_path, nodes=100, ranks_per_node=2, lines=50, job_seconds=1)
    assert [log.read_bytes() for log in measured.logs] == [log_text(50)] * 200
