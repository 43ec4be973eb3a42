"""Event files, held against the real tensorboard package in both directions."""

import io
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto

from muster.results.events import wire
from muster.results.events.writer import write_events
from muster.results.parsing import parse
from muster_workloads.tfevents import frame, nested
from results import logs
from results.reading import has, read


@pytest.fixture(scope="module")
def events():
    file = io.BytesIO()
    writer = RecordWriter(file)
    writer.write(Event(wall_time=1, file_version="brain.Event:2").SerializeToString())
    for step in range(1, 21):
        for at, value in (
            (step, Summary.Value(tag="lm loss", simple_value=logs.loss(step))),
            (step * 48, Summary.Value(tag="lm loss vs samples", simple_value=1)),
            (step, Summary.Value(tag="iteration-time", tensor=make_tensor_proto(0.25))),
            (step, Summary.Value(tag="größe", tensor=make_tensor_proto(-step))),
            (step, Summary.Value(tag="weights", tensor=make_tensor_proto([1.0] * 1000 * step))),
        ):
            writer.write(Event(step=at, summary=Summary(value=[value])).SerializeToString())
    return file.getvalue()


def test_reads_what_tensorboard_writes(events):
    log = read(events)
    has(log, format="tensorboard", cut_off=False)
    assert [record["loss"] for record in log["records"]] == list(map(logs.loss, range(1, 21)))
    assert log["records"][1] == {
        "step": 2,
        "lm loss": 8.8,
        "loss": 8.8,
        "iteration-time": 0.25,
        "step_time_ms": 250,
        "größe": -2,
    }


def test_damage_ends_the_reading_and_is_reported(events):
    flipped = events.replace(b"lm loss\x15\x00\x00\x08A", b"lm loss\x15\x00\x00\x09A")  # step 5
    has(read(flipped)["summary"], step=4)
    assert read(flipped)["cut_off"] and read(events[:-1])["cut_off"]


@given(st.lists(st.binary(max_size=40), min_size=1, max_size=4))
def test_no_event_makes_the_reader_crash(payloads):
    framed = (frame(nested(5, nested(1, payload))) for payload in payloads)
    assert read(b"".join(framed) + frame(payloads[0]))["format"] == "tensorboard"


def test_tensorboard_reads_what_we_write(tmp_path):
    text = logs.own(range(1, 60_001)) + "step=60001 loss=nan step_time_ms=1e300\n"
    (sheet,) = parse(io.BytesIO(text.encode()))
    write_events(tmp_path / "events.out.tfevents.0.test", sheet, 1e9)
    with (tmp_path / "events.out.tfevents.0.test").open("rb") as file:
        frames = list(wire.frames(file))
    assert 10_000 < len(frames) < 60_000
    (tmp_path / "events.out.tfevents.0.test").write_bytes(
        b"".join(map(frame, [frames[0], *frames[-50:]]))
    )
    found = EventAccumulator(str(tmp_path)).Reload()
    *earlier, last = found.Scalars("loss")
    assert len(earlier) == 49 and last.step == 60_001 and math.isnan(last.value)
    assert all(point.value == pytest.approx(logs.loss(point.step)) for point in earlier)
    assert found.Scalars("step_time_ms")[-1].value == math.inf
