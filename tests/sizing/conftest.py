import pytest

from results.reading import muster


@pytest.fixture
def plan():
    """The JSON of `muster plan FLAGS`, without the cost of a process."""
    return lambda flags, *more: muster("plan", *flags.split(), *more, "--json").json
