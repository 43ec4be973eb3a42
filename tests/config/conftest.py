import textwrap

import pytest

from muster.config.cluster import HostChoice
from muster.config.experiment import Experiment


@pytest.fixture
def load(project, monkeypatch):
    """The Manifest of an experiment file with this text."""
    monkeypatch.chdir(project.folder)
    for name in ("MUSTER_CLUSTER", "SLURM_JOB_ID"):
        monkeypatch.delenv(name, raising=False)

    def load(text, *settings, accelerators=(), **choice):
        content = text if isinstance(text, bytes) else textwrap.dedent(text)
        file = project.write("experiment.yaml", content)
        return Experiment(file, HostChoice(**choice), settings).resolve(accelerators)

    return load
