"""Whatever a value holds, the real bash hands it to the program unchanged."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from muster.config.templates import Scope, render_shell
from muster.config.values import Text

PLACES = {
    "{{ v }}": "{}",
    "'{{ v }}'": "{}",
    '"{{ v }}"': "{}",
    "$'{{ v }}'": "{}",
    "--flag={{ v }}.x": "--flag={}.x",
    '"$A{{ v }}"': "a{}",
    '"it\'s {{ v }}"': "it's {}",
    '"$(printf %s. {{ v }})"': "{}.",
    '"$(printf %s. "{{ v }}")"': "{}.",
    "\\'{{ v }}": "'{}",
}
VALUES = st.text(st.sampled_from(list("ab 1'\"\\$`(){}[]*?~!#;&|<>=\n\t\r-é日")), max_size=12)


def arguments(text, **values):
    script = render_shell(Text(f"A=a\n# it's a comment\nprintf '%s\\0' {text}"), Scope(values))
    out = subprocess.run(["bash", "-ec", script], capture_output=True, check=True).stdout
    return out.decode().split("\0")[:-1]


@settings(max_examples=150)
@given(VALUES)
def test_a_value_is_one_argument_in_any_place(value):
    assert arguments(" ".join(PLACES), v=value) == [form.format(value) for form in PLACES.values()]


@pytest.mark.parametrize("place", ["{{ v }}", "'{{ v }}'", '"{{ v }}"'])
def test_a_list_is_several_arguments(place):
    assert arguments(place, v=["a b", "", "$c"]) == ["a b", "", "$c"]


def test_raw_opts_out():
    assert arguments("{{ v | raw }}", v="--x $A") == ["--x", "a"]
