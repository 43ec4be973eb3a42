"""The search inside a node, with CPU ranks, and NCCL's graph file."""

import json
import os
import re
from pathlib import Path

import pytest

import muster
from muster.core.errors import InputError
from muster.network.pathfinder import graphfile

DUMP = """<graphs version="1">
  <graph id="0" pattern="4" crossnic="0" nchannels="2" speedintra="20" speedinter="20" {types}>
    <channel><net dev="0"/><gpu dev="0" rank="8"/><gpu dev="1"/><gpu dev="2"/><net dev="0"/>
    </channel>
    <channel><net dev="1"/><gpu dev="2"/><gpu dev="0"/><gpu dev="1"/><net dev="1"/></channel>
  </graph>
</graphs>
""".format(types='typeintra="PHB" typeinter="PIX" samechannels="0"')


def as_nccl_reads(text):
    """The (attributes, channels) of the one graph. NCCL's parser takes only this much of XML."""
    assert re.fullmatch(r'([ \n]*(<\w+( \w+="[\w.+-]*")*/?>|</\w+>))*\n', text)
    assert text.startswith('<graphs version="1">')
    (heading,) = re.findall(r"<graph (.*?)>", text)
    attributes = dict(re.findall(r'(\w+)="(.*?)"', heading))
    needed = "id pattern crossnic nchannels speedintra speedinter typeintra typeinter samechannels"
    assert set(needed.split()) <= set(attributes)
    channels = [re.findall(r'<(\w+) dev="(\w+)"/>', part) for part in text.split("<channel>")[1:]]
    assert (attributes["id"], attributes["pattern"]) == ("0", "4")
    assert int(attributes["nchannels"]) == len(channels)
    return attributes, [" ".join(map("".join, channel)) for channel in channels]


def test_cpu_ranks_are_searched_and_saved_transfers_are_not_measured_again(project):
    # A saved figure says that rank 0 is slow to reach rank 2, so no ring with that hop is tried.
    earlier = {
        "finished": False,
        "ring": [],
        "hosts": ["localhost"],
        "transport": "torch.distributed (gloo)",
        "device_type": "cpu",
        "devices": [0, 1, 2],
        "transfers": [{"hops": [[0, 2]], "gb_s": 1e-6}],
    }
    project.write("devices.json", json.dumps(earlier))
    flags = "--devices --ranks 3 --duration 20ms --nccl-graph ring.xml --json"
    done = project.muster("net", "path", *flags.split())
    found = done.json
    assert "Going on from 1 saved measurement" in done.err
    assert (found["ring"], found["search_complete"]) == ([0, 1, 2], True)
    tried = [entry["hops"] for entry in found["transfers"]]
    assert tried == [[[0, 2]], [[0, 1]], [[0, 1], [1, 2], [2, 0]]]
    assert found["transfers"][0]["gb_s"] == 1e-6 < found["after_gb_s"]
    assert as_nccl_reads((project.folder / "ring.xml").read_text())[1] == ["gpu0 gpu1 gpu2"]


def test_a_dump_keeps_its_adapters_and_the_gpus_next_to_them(project):
    (like,) = graphfile.read_graphs(project.write("dump.xml", DUMP), "")
    text = graphfile.render([graphfile.ring_graph([0, 2, 1], 5.0, like)])
    attributes, channels = as_nccl_reads(text)
    assert channels == ["net0 gpu0 gpu2 gpu1 net0", "net1 gpu2 gpu1 gpu0 net1"]
    assert (attributes["speedintra"], attributes["typeinter"]) == ("20", "PIX")
    assert "rank" not in text


def test_a_real_graph_is_read():
    if not os.environ.get("MUSTER_SAMPLES"):
        pytest.skip("needs $MUSTER_SAMPLES")
    file = Path(os.environ["MUSTER_SAMPLES"], "nccl-xml/graph_azure_ncv4.xml")
    ring, *others = graphfile.read_graphs(file, "")
    assert [channel.gpus for channel in ring.channels] == [(0, 1, 2, 3), (0, 3, 2, 1)]
    assert len(others) == 2


@pytest.mark.parametrize(
    "text", ["", DUMP[:200], '<system version="1"/>', DUMP.replace('dev="2"', 'dev="1"')]
)
def test_other_xml_is_refused(project, text):
    with pytest.raises(InputError, match=r"dump\.xml"):
        graphfile.read_graphs(project.write("dump.xml", text), "")


@pytest.fixture
def with_graph(project):
    project.write("ring.xml", graphfile.render([graphfile.ring_graph([0, 2, 3, 1], 12.0)]))
    keys = {"cluster": {"local": 2, "network": {"graph": "ring.xml"}}, "nodes": 1}
    return lambda **more: project.experiment(**keys | {"ranks_per_node": 4} | more)


def test_each_rank_gets_the_graph(project, with_graph):
    with_graph(run='cat "$NCCL_GRAPH_FILE"')
    (run,) = project.run("--json").runs
    for rank in range(4):
        assert as_nccl_reads(project.log(run["id"], rank).read_text())[1] == ["gpu0 gpu2 gpu3 gpu1"]


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"run": "train --tensor-model-parallel-size 2"}, "only part of a node"),
        ({"run": "train {{ tp }}", "sweep": {"tp": [1, 2]}}, "tp=2 makes groups"),
        ({"run": "train", "model": {"preset": "llama2-7b", "pp": 2}}, "pp=2 makes groups"),
        ({"run": "train", "ranks_per_node": 2}, "its ring has 4 GPUs"),
        ({"run": "train", "nodes": 2}, "serves only one node"),
    ],
)
def test_a_layout_that_would_break_nccl_is_refused(with_graph, keys, message):
    with pytest.raises(InputError, match=message):
        muster.dry_run(with_graph(**keys))
