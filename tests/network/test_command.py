"""`muster net path` on nodes of this machine: its files, its listener and bad input."""

import json
import os
import socket

import pytest

from muster.agent.probes import links
from muster.cli.views.heatmap import print_heat_map
from muster.report.links import links_page
from network.simulated import Network

QUICK = ("net", "path", "--duration", "10ms")


def test_one_host_gets_a_plain_answer(project):
    done = project.muster("net", "path", "--json")
    assert "only one host" in done.err
    assert [done.json[key] for key in ("ring", "links", "slow_links", "slow_hosts")] == [
        ["localhost"],
        *[[]] * 3,
    ]


def test_a_file_for_other_hosts_is_refused_and_kept(project):
    project.write("cluster.yaml", "local: 2")
    text = json.dumps({"ring": ["local0", "gpu1", "gpu2"]})
    file = project.write("paths.json", text)
    done = project.muster(*QUICK, "--out", "paths.json", status=2)
    assert "The file lacks local1. Only the file has gpu[1-2]." in done.err
    assert "Saved: paths-" in project.muster(*QUICK).out  # the default steps aside
    assert file.read_text() == text
    project.muster(*QUICK, "--out", "paths.json", "--fresh")
    first = json.loads(file.read_text())
    assert (first["ring"], len(first["links"])) == (["local0", "local1"], 2)
    assert project.muster(*QUICK, "--reuse", "--json").json["links"] == first["links"]


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--best 3", "only 2 hosts"),
        ("--out notes.txt --fresh", "is not the JSON that `muster net path` writes"),
        ("--out missing/paths.json", "does not exist"),
        ("--write-hostfile cluster.yaml", "one of this command's inputs"),
        ("--slots 8", "--slots needs --write-hostfile"),
        ("--devices --best 1", "do not go together"),
        ("--devices", "give --ranks N"),
        ("--budget soon", "--budget"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(project, flags, message):
    files = {project.write("cluster.yaml", "local: 2"), project.write("notes.txt", "mine")}
    assert message in project.muster(*QUICK, *flags.split(), status=2).err
    assert set(project.folder.iterdir()) == files
    assert {file.read_text() for file in files} == {"local: 2", "mine"}


def test_the_listener_takes_only_its_peers_and_then_closes():
    token = "a" * 32
    port = links.listen(token, "127.0.0.1", ["127.0.0.1"])
    try:
        for wrong_token, source in (("b" * 32, "127.0.0.1"), (token, "127.0.0.2")):
            with pytest.raises(OSError):
                links.connect(wrong_token, "127.0.0.1", port, 1, 5, source)
        assert links.connect(token, "127.0.0.1", port, 2, 5, "127.0.0.1") > 0
        assert links.send(token, 0.02) > 0
    finally:
        links.close("b" * 32)
        links.close(token)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


@pytest.mark.parametrize("count", [4, 40, 150])
def test_the_heat_maps_show_a_slow_link_at_any_size(count, capsys):
    network = Network(count)
    network.hosts[0] = "<b>&"
    network.pairs = {frozenset(("h1", "h2")): 0.5}
    document = network.find(rounds=4) | {"measured": "today"}
    print_heat_map(document)
    _, *rows = capsys.readouterr().out.splitlines()
    assert 1 <= "".join(rows).count("!" if count == 4 else "#") <= 2
    assert len(rows) <= 66
    page = links_page(document)
    assert 1 <= page.count('<td class="level1') <= 2
    assert "<b>" not in page and "&lt;b&gt;&amp;" in page


def test_accelerators_without_torch_are_measured_over_tcp_with_a_warning(project):
    project.write("bin/nvidia-smi", "#!/bin/sh\necho 'GPU 0: Card'; echo 'GPU 1: Card'", 0o755)
    project.write("hidden/torch.py", "raise ImportError('no torch here')")
    cluster = {
        "local": 2,
        "env": {"PYTHONPATH": f"{project.folder}/hidden", "CUDA_VISIBLE_DEVICES": 1},
        "setup": "touch rank-$MUSTER_HOST-$LOCAL_RANK; test -n {{ run_dir }}",
    }
    project.write("cluster.yaml", json.dumps(cluster))
    env = {"PATH": f"{project.folder}/bin:{os.environ['PATH']}"}
    done = project.muster(*QUICK, "--json", env=env)
    assert done.json["transport"] == "tcp"
    assert "no torch here" in done.err and "TCP is measured instead" in done.err
    started = sorted(file.name for file in project.folder.glob("rank-*"))
    assert started == ["rank-local0-0", "rank-local1-0"]  # one for each GPU that a job would see
    assert "no torch here" in project.muster(*QUICK, "--transport", "torch", status=1).err
