import json

import pytest
from click.testing import CliRunner

from muster.cli.commands.plan import command


@pytest.fixture
def plan():
    """The JSON of `muster plan FLAGS`, without the cost of a process."""

    def run(flags, *more):
        done = CliRunner().invoke(
            command, [*flags.split(), *more, "--json"], catch_exceptions=False
        )
        assert done.exit_code == 0, done.output
        return json.loads(done.output[done.output.index("{") :])

    return run
