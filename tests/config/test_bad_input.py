"""Bad input names the file, the line and the fix, and nothing starts."""

import pytest

from muster.core.errors import InputError

BOMB = "run: x\nparams:\n  a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"  a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)
AXIS = f"[{', '.join(map(str, range(100)))}]"
CASES = {
    "unknown key": ("run: x\nswep: {a: [1]}", 2, 'Did you mean "sweep"?'),
    "unknown inner key": ("run: x\ncluster:\n  hosts: a\n  ssh: {usr: me}", 4, '"user"'),
    "the cluster's key": ("run: x\nhosts: n[1-2]", 2, "under `cluster:`"),
    "duplicate key": ("run: x\nnodes: 1\nrun: y", 3, "first on line 1"),
    "duplicate inner key": ("run: x\nenv:\n  A: 1\n  A: 2", 4, 'duplicate key "A"'),
    "no run": ("nodes: 1", 1, '"run" is missing'),
    "undefined": ("params: {seq: 1}\nrun: |\n  echo\n  echo {{ sq }}", 4, 'Did you mean "seq"?'),
    "unclosed": ("run: echo {{ a", 1, "never closed"),
    "unfilled": ("run: x\nenv:\n  DATA: <FILL_IN>", 3, "<FILL_IN> is still to be filled in"),
    "too many nodes": ("cluster: {hosts: 'n[1-2]'}\nnodes: 3\nrun: x", 2, "only 2 hosts"),
    "no hostfile": ("run: x\ncluster: {hostfile: nosuch}", 2, "nosuch does not exist"),
    "no cluster file": ("run: x\ncluster: nosuch.yaml", 2, "nosuch.yaml does not exist"),
    "dash": ("run: x\ncluster:\n  hosts: [-oProxyCommand=x]", 3, 'starts with "-"'),
    "dash after user": ("run: x\ncluster:\n  hosts: me@-x", 3, 'starts with "-"'),
    "many hosts": ("run: x\ncluster:\n  hosts: n[1-999999999999]", 3, "100,000 hosts"),
    "many hosts, multiplied": ("run: x\ncluster:\n  hosts: r[1-999]n[1-999]", 3, "100,000 hosts"),
    "many runs": (f"run: x\nsweep: {{a: {AXIS}, b: {AXIS}, c: {AXIS}}}", 2, "1,000,000 runs"),
    "many repeats": ("run: x\nrepeat: 100001", 2, "100,001 runs"),
    "own launcher": ("nodes: 1\nrun: cd a && torchrun train.py", 2, "launcher"),
    "circle": ("run: x\nparams:\n  a: '{{ b }}'\n  b: '{{ a }}'", 4, "depends on itself"),
    "sandbox": ("run: echo {{ ''.__class__.__mro__ }}", 1, "sandbox"),
    "tab": ("run: x\nenv:\n\tA: 1", 3, "not tabs"),
    "no-break space": ("nodes: 1\nrun:\xa0x\nenv: {A: 1}", 2, "no-break space"),
    "harmless no-break space": ("run: |\n  a\n  \xa0b\nenv: {A: 1", 4, "Close the bracket"),
    "bare placeholder": ("run: x\nnodes: {{ n }}", 2, "needs quotes"),
    "zero nodes": ("run: x\nnodes: 0", 2, "whole number"),
    "bad time": ("run: x\ntimeout: soon", 2, "Write 90s"),
    "bad cause": ("run: x\nallow_failure: [oom]", 2, "not a cause"),
    "all excluded": ("run: x {{ a }}\nsweep: {a: [1]}\nexclude: [a == 1]", 3, "leaves no run"),
    "here-document": ("params: {a: $(x)}\nrun: |\n  cat <<E\n  {{ a }}\n  E", 4, "| raw"),
    "python tag": ("run: !!python/object/apply:os.system [x]\nnodes: !x 1", 2, "tag"),
}


@pytest.mark.parametrize(("text", "line", "words"), CASES.values(), ids=CASES)
def test_the_message_has_the_line_and_the_fix(load, text, line, words):
    with pytest.raises(InputError) as caught:
        load(text)
    assert str(caught.value).startswith(f"experiment.yaml:{line}: ")
    assert words in str(caught.value)


def test_an_alias_bomb_is_refused_and_not_expanded(load):
    with pytest.raises(InputError, match="aliases are expanded"):
        load(BOMB)


@pytest.mark.parametrize("content", [b"", b"- a\n", b"\x00\x01\x02", b"[\n" * 5000, b"a: &a [*a]"])
def test_what_is_no_experiment_is_refused(load, content):
    with pytest.raises(InputError, match=r"experiment\.yaml"):
        load(content)


@pytest.mark.parametrize(
    ("setting", "words"),
    [("sise=1", 'Did you mean "size"?'), ("timeout=1h", ".timeout="), ("size", "cannot read")],
)
def test_a_mistaken_set_is_refused(load, setting, words):
    with pytest.raises(InputError) as caught:
        load("run: echo {{ size }}\nparams: {size: 1}", setting)
    assert words in str(caught.value)


def test_the_command_exits_2_and_leaves_nothing(project):
    project.experiment("run: touch ran {{ a }}\nsweep: {a: [1, 2]}\nnodes: '{{ a }}'")
    done = project.run(status=2)
    assert "experiment.yaml:3: 2 nodes are wanted" in done.err
    assert [path.name for path in project.folder.iterdir()] == ["experiment.yaml"]
    assert "nosuch.yaml does not exist" in project.muster("run", "nosuch.yaml", status=2).err
    assert 'Did you mean "run"?' in project.muster("rum", status=2).err


def test_a_placeholder_in_on_finish_gets_a_warning(project):
    project.experiment(run="true", on_finish="echo {{ name }}")
    assert "`on_finish` has no placeholders" in project.run("--dry-run").err
