"""The agent and its channel, with no cluster."""

import ast
import asyncio
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import muster.agent
from muster.agent.probes import facts
from muster.agent.runtime import wire
from muster.core.cluster import Cluster, Host
from muster.fleet.fleet import Fleet


@pytest.mark.parametrize(
    "file", sorted(Path(muster.agent.__file__).parent.rglob("*.py")), ids=lambda file: file.name
)
def test_it_needs_only_the_standard_library_and_the_syntax_of_3_6(file):
    for node in ast.walk(ast.parse(file.read_text(), feature_version=(3, 6))):
        if isinstance(node, ast.Import):
            assert {alias.name.split(".")[0] for alias in node.names} <= sys.stdlib_module_names
        if isinstance(node, ast.ImportFrom) and not node.level:
            newer = {"__future__", "dataclasses"}
            is_own = node.module.startswith("muster.agent")
            assert is_own or node.module.split(".")[0] in sys.stdlib_module_names - newer


@given(
    st.lists(st.tuples(st.binary(max_size=30), st.integers(0, 400)), max_size=4),
    st.sampled_from([b"", b"Welcome\n", b"\x00\xf5", b"\x00"]),
    st.integers(1, 5000),
)
def test_messages_survive_noise_and_any_cutting(pieces, noise, step):
    messages = [({"n": n}, (data + wire.MARK) * times) for n, (data, times) in enumerate(pieces)]
    stream = b"".join(noise + chunk for message in messages for chunk in wire.encode(*message))
    decoder, heard = wire.Decoder(), []
    for at in range(0, len(stream), step):
        heard += decoder.feed(stream[at : at + step])
    assert heard == messages


def test_short_commands():
    async def work():
        host = Host("here", "here", local=True)
        async with Fleet(Cluster((host,))) as fleet:
            node = await fleet.connect(host)
            return [
                await node.run(["sh", "-c", "echo $A; echo é >&2; exit 3"], env={"A": "a b"}),
                await node.run(["cat"], data=b"x" * 300_000),
                await node.run(["sh", "-c", "sleep 60 & echo left"]),
                await node.run(["sleep", "60"], timeout=0.1),
                await node.run(["no-such-program"]),
            ]

    said, large, left, slow, missing = asyncio.run(work())
    assert (said.status, said.out, said.errors) == (3, "a b\n", "é\n")
    assert large.out == "x" * 300_000
    assert (left.status, left.out) == (0, "left\n")
    assert (slow.status, missing.status) == (None, 127)


@pytest.mark.parametrize(
    ("files", "vendor"),
    [
        ({"dev/nvidia0": "", "dev/nvidia1": "", "dev/nvidiactl": ""}, "nvidia"),
        (
            {
                f"sys/class/kfd/kfd/topology/nodes/{n}/properties": f"simd_count {simds}\n"
                for n, simds in enumerate([0, 440, 440])
            },
            "amd",
        ),
        ({f"sys/class/accel/accel{n}/device/vendor": "0x1da3\n" for n in (0, 1)}, "gaudi"),
    ],
)
def test_accelerators_are_counted(project, monkeypatch, files, vendor):
    for name in (name for names in facts.VISIBLE_DEVICES.values() for name in names):
        monkeypatch.delenv(name, raising=False)
    for name, text in files.items():
        project.write(name, text)
    assert facts.accelerators(str(project.folder)) == (vendor, ["0", "1"])
    monkeypatch.setenv(facts.VISIBLE_DEVICES[vendor][0], "1")
    assert facts.accelerators(str(project.folder)) == (vendor, ["1"])
