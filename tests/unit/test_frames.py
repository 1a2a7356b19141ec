"""Whatever bytes arrive, the decoder gives messages or BadFrame, and nothing else."""

import contextlib

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from msgspec import msgpack
from support.fuzzing import examples

from sexton.model.jobs import Options, Outcome
from sexton.model.nodes import AgentId, NodeInfo
from sexton.model.tasks import Command
from sexton.protocol import agent as ap
from sexton.protocol.client import FromClient
from sexton.wire import frames, greetings

thorough = examples(60)
KINDS = [ap.FromAgent, ap.ToAgent, FromClient]

ids = st.integers(0, 2**63 - 1)
values = st.binary(max_size=40) | st.tuples(st.just("7.result"), ids)
offer = NodeInfo(
    "n", AgentId("spool", 1, 2, ("host", "boot", "pids")), 10_000, counts={"memory": 1}
)
from_agent = st.one_of(
    st.builds(ap.Finished, ids, st.builds(Outcome, value=values, stdout=values, error=st.text())),
    st.builds(ap.Join, st.just(offer), st.lists(ids, max_size=3)),
    st.builds(ap.FileChunk, st.just("7.stdout"), ids, st.binary(max_size=40)),
    st.builds(ap.Leaving, st.text()),
)
to_agent = st.builds(
    ap.Assign, ids, ids, ids, ids, ids, st.just(Command([b"x"])), st.just(Options())
)
anything = st.recursive(
    st.none() | st.integers(-1, 2**64 - 1) | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


def framed(body):
    return bytearray(len(body).to_bytes(4) + body)


def survives(data):
    for kinds in KINDS:
        with contextlib.suppress(frames.BadFrame):
            frames.Decoder(kinds).take(bytearray(data))


@thorough
@given(st.lists(st.lists(from_agent, max_size=3), max_size=4), st.integers(1, 50))
def test_messages_arrive_whole_however_the_stream_is_cut(batches, step):
    data = b"".join(map(frames.encode, batches))
    decoder, buffer, found = frames.Decoder(ap.FromAgent), bytearray(), []
    for start in range(0, len(data), step):
        buffer += data[start : start + step]
        found += decoder.take(buffer)
    assert found == [message for batch in batches for message in batch]
    assert not buffer


@thorough
@given(st.binary(max_size=100))
@example(b"\xdd\xff\xff\xff\xff")  # a list that claims four thousand million items
@example(b"\x91\x93\x20\x01\xdd\xff\xff\xff\xff")  # the same for the pids of a stuck attempt
@example(b"\x91\x93\x1e\x01" + b"\x91" * 100_000)  # nested without end
def test_noise(body):
    survives(body)
    survives(framed(body))


@thorough
@given(from_agent | to_agent, st.integers(0), st.integers(0, 4), st.binary(max_size=5))
def test_a_damaged_message(message, place, length, noise):
    body = bytearray(msgpack.encode([message]))
    place %= len(body)
    body[place : place + length] = noise
    survives(framed(body))


@thorough
@given(st.integers(0, 70), st.lists(anything, max_size=5))
def test_a_known_tag_with_any_fields(tag, fields):
    survives(framed(msgpack.encode([[tag, *fields]])))


def test_an_oversized_frame_is_refused_by_its_length_alone():
    decoder = frames.Decoder(ap.FromAgent)
    assert decoder.take(bytearray(frames.MAX_FRAME.to_bytes(4))) == []
    with pytest.raises(frames.BadFrame, match="past the limit"):
        decoder.take(bytearray((frames.MAX_FRAME + 1).to_bytes(4)))


def test_a_large_batch_is_split_into_frames():
    batch = [ap.OutputTail(number, bytes(1 << 20)) for number in range(40)]
    assert frames.Decoder(ap.FromAgent).take(bytearray(frames.encode(batch))) == batch


@pytest.mark.parametrize("extra", [-9, -8, -7, 17 << 20])
def test_a_message_that_is_too_long_for_a_frame_goes_on_in_the_next(extra):
    batch = [ap.Started(1), ap.OutputTail(2, b"x" * (frames.MAX_FRAME + extra - 1)), ap.Started(3)]
    data = frames.encode(batch)
    decoder, buffer, found = frames.Decoder(ap.FromAgent), bytearray(), []
    for start in range(0, len(data), 1_000_003):
        buffer += data[start : start + 1_000_003]
        found += decoder.take(buffer)
    assert (found == batch, len(buffer)) == (True, 0)


def test_a_message_may_not_go_on_for_ever(monkeypatch):
    monkeypatch.setattr(frames, "MAX_MESSAGE", 2 * frames.MAX_FRAME)
    data = frames.encode([ap.OutputTail(1, bytes(3 * frames.MAX_FRAME))])
    with pytest.raises(frames.BadFrame, match="a message is past the limit"):
        frames.Decoder(ap.FromAgent).take(bytearray(data[: frames.MAX_FRAME + 100]))


@pytest.mark.parametrize("name", ["../keys.json", "/etc/passwd", "1.a/../b", "1.stdout\n", ""])
def test_no_file_name_leads_out_of_its_directory(name):
    with pytest.raises(frames.BadFrame):
        frames.Decoder(ap.FromAgent).take(bytearray(frames.encode([ap.ReadFile(name, 0)])))


@thorough
@given(st.sampled_from([b"", b"sexton ", b"sexton 1 0.1.0 "]), st.binary(max_size=120))
def test_a_greeting_is_judged_within_100_bytes(start, rest):
    with contextlib.suppress(frames.BadFrame):
        assert greetings.take(bytearray(start + rest)) or len(start + rest) < 100
