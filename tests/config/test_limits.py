"""Counts that no cluster has are refused before anything is built for them."""

import pytest


@pytest.mark.parametrize(
    ("keys", "limit"),
    [
        ({"nodes": 10**9}, "20,000"),
        ({"sweep": {"nodes": [1, 20_001]}}, "20,000"),
        ({"nodes": 20_000, "ranks_per_node": 4096}, "250,000"),
        ({"nodes": 20_000, "slurm": {"gpus_per_node": 999}}, "250,000"),
        ({"spares": 10**9}, "20,000"),
        ({"retries": 10**9}, "100,000"),
        ({"resubmit": 10**9}, "100,000"),
        ({"slurm": {"cpus_per_node": 10**9}}, "65,533"),
    ],
)
def test_a_count_past_its_limit_is_refused(project, keys, limit):
    project.experiment(**{"run": "true", "slurm": {"partition": "main"}} | keys)
    assert limit in project.run("--dry-run", status=2).err
