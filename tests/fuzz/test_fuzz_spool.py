"""A damaged spool gives the start of what was written, and is whole only if no attempt is gone."""

import tempfile
from contextlib import closing
from pathlib import Path

from hypothesis import example, given
from hypothesis import strategies as st
from support.fuzzing import examples

from sexton.agent.spool import FORMAT, Header, Spool, SpoolAdd, SpoolError, SpoolRemove
from sexton.model.jobs import Outcome
from sexton.model.nodes import AgentId, NodeSetup
from sexton.protocol.agent import Finished, Started

HEADER = Header(FORMAT, "service", AgentId("spool", 1, 2, ("host", "boot", "")), [], NodeSetup())

ids = st.integers(0, 2**63 - 1)
added = st.builds(SpoolAdd, st.lists(st.tuples(ids, ids), min_size=1, max_size=2))
reports = st.one_of(
    st.builds(SpoolRemove, st.lists(ids, max_size=2)),
    st.builds(Started, ids),
    st.builds(Finished, ids, st.builds(Outcome, value=st.binary(max_size=30))),
)
# As an agent writes them: new attempts come first.
batches = st.builds(list.__add__, st.lists(added, max_size=1), st.lists(reports, max_size=2))
steps = st.lists(
    st.tuples(st.sampled_from(["append", "append", "append", "compact", "reopen"]), batches),
    max_size=6,
)
damages = st.tuples(
    st.sampled_from(["cut", "flip", "overwrite", "insert", "new tail"]),
    st.integers(0, 1000),
    st.binary(min_size=1, max_size=40) | st.integers(1, 100).map(bytes),
)


def take_over(directory):
    spool = Spool(directory, 0)
    found = spool.read()
    spool.claim(HEADER)
    return spool, found


def write(directory, history):
    """Returns the records that the log should hold."""
    spool, written = take_over(directory)
    for step, batch in history:
        if step == "reopen":
            spool.close()
            spool, found = take_over(directory)
            assert (found, spool.whole) == (written, True)
        elif step == "compact":
            written = [SpoolAdd([(1, 1)]), *(each for each in batch if type(each) is not SpoolAdd)]
            spool.compact(written)
        else:
            spool.append(batch, list)
            written = written + batch
    spool.close()
    return written


def damage(path, how, place, noise):
    data = bytearray(path.read_bytes())
    place %= len(data) + 1
    if how == "flip" and data:
        data[place - 1] ^= noise[0] or 1
    elif how in ("cut", "new tail"):
        data[place:] = noise * (how == "new tail")
    else:
        data[place : place + len(noise) * (how == "overwrite")] = noise
    path.write_bytes(data)


@examples(150)
@given(steps, st.lists(damages, min_size=1, max_size=2))
def test_damage_to_the_log_hides_no_attempt(history, harm):
    with tempfile.TemporaryDirectory() as directory:
        written = write(directory, history)
        for each in harm:
            damage(Path(directory, "log"), *each)
        spool, found = take_over(directory)
        with closing(spool):
            assert found == written[: len(found)]
            assert not (spool.whole and SpoolAdd in map(type, written[len(found) :]))
            spool.append([Started(1)], list)
        spool, mended = take_over(directory)
        spool.close()
        assert (mended, spool.whole) == ([*found, Started(1)], True)


@examples(80)
@given(steps, st.sampled_from(["agent", "lock"]), damages)
@example([], "agent", ("new tail", 0, b"\x81\xa1x" + b"\x91" * 100_000))  # nested without end
def test_damage_beside_the_log_costs_no_record(history, name, harm):
    with tempfile.TemporaryDirectory() as directory:
        written = write(directory, history)
        damage(Path(directory, name), *harm)
        try:
            spool, found = take_over(directory)
        except SpoolError as error:  # the damage hit the number of the format
            assert name == "agent" and "newer sexton" in str(error)
        else:
            spool.close()
            assert found == written
