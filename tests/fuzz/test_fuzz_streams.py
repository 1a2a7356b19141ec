"""Where a stream is cut into reads makes no difference, whether it is sound or damaged."""

import os
import select
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st
from msgspec import msgpack
from support.fuzzing import examples

from sexton.contain import channel
from sexton.model.jobs import Outcome
from sexton.protocol import agent as ap
from sexton.wire import frames, greetings

ids = st.integers(0, 2**63 - 1)
messages = st.one_of(
    st.builds(ap.Finished, ids, st.builds(Outcome, value=st.binary(), error=st.text())),
    st.builds(ap.Returned, st.lists(ids, max_size=3)),
    st.builds(ap.Leaving, st.text()),
)
fields = st.none() | st.integers() | st.text() | st.binary() | st.tuples(st.text(), ids)
sizes = st.just(frames.MAX_FRAME) | st.integers(1, 20)
cuts = st.lists(st.integers(0, 150), max_size=6)


def pieces(data, places):
    places = sorted(places)
    return [data[start:end] for start, end in zip([0, *places], [*places, None], strict=True)]


def hear(reads):
    """The role, the messages and what is left over, or the complaint."""
    decoder, buffer, role, found = frames.Decoder(ap.FromAgent), bytearray(), None, []
    try:
        for read in reads:
            buffer += read
            if role := role or greetings.take(buffer):
                found += decoder.take(buffer)
    except frames.BadFrame as error:
        return str(error)
    return role, msgpack.encode(found), bytes(buffer)  # as bytes, since NaN equals nothing


def frames_of(size):
    """With small ones, a message goes on over several."""
    return mock.patch.multiple(frames, MAX_FRAME=size, _CONTINUED=(1 << 31 | size).to_bytes(4))


@examples(60)
@given(st.sampled_from(["agent", "controller"]), st.lists(messages, max_size=3), sizes, cuts)
def test_all_that_follows_a_greeting_arrives(role, sent, size, places):
    with frames_of(size):
        found = hear(pieces(greetings.line(role) + frames.encode(sent), places))
    assert found == (role, msgpack.encode(sent), b"")


@examples(100)
@given(st.lists(messages, max_size=3), st.integers(0), st.integers(0, 4), st.binary(), sizes, cuts)
def test_damage_is_judged_alike_however_it_arrives(sent, place, length, noise, size, places):
    with frames_of(size):
        data = bytearray(greetings.line("agent") + b"".join(frames.encode([m]) for m in sent))
        place %= len(data)
        data[place : place + length] = noise
        found = hear([data])
        assert hear(pieces(data, places)) == found
    assert isinstance(found, tuple) or found.isprintable()


@examples(60)
@given(st.lists(st.lists(fields, max_size=4).map(tuple), max_size=4), cuts)
def test_a_channel_gives_each_frame_as_soon_as_it_is_whole(sent, places):
    packed = [channel.pack(each) for each in sent]
    ends = [sum(map(len, packed[: count + 1])) for count in range(len(packed))]
    buffer, found, arrived = bytearray(), [], 0
    for piece in pieces(b"".join(packed), places):
        buffer += piece
        arrived += len(piece)
        found += channel.unpack(buffer)
        assert found == sent[: sum(end <= arrived for end in ends)]
    assert not buffer


@examples(60)
@given(st.lists(st.sampled_from(["offer", "offer", "claim", "claim", "take back"]), max_size=30))
def test_an_attempt_is_claimed_or_taken_back_but_never_both(steps):
    reader, writer = os.pipe2(os.O_NONBLOCK)
    pipe, offered, sent, claimed, taken = channel.ClaimPipe(reader), [], [], [], []
    try:
        for step in [*steps, *["claim"] * len(steps)]:
            if step == "offer":
                offered.append(len(offered) + 1)
                os.write(writer, offered[-1].to_bytes(channel.CLAIM_BYTES))
                sent.append(offered[-1])
            elif step == "claim" and sent:
                attempt = sent.pop(0)
                claimed += [attempt] * pipe.claim(attempt)
            elif step == "take back":
                while select.select([reader], [], [], 0)[0]:
                    taken.append(int.from_bytes(os.read(reader, channel.CLAIM_BYTES)))
    finally:
        os.close(reader)
        os.close(writer)
    assert sorted(claimed + taken) == offered
