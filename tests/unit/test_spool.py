"""The spool gives back what was written, and knows when it cannot."""

import contextlib
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import msgpack
from support.fuzzing import examples

from sexton.agent.spool import FORMAT, Header, Spool, SpoolAdd, SpoolError, SpoolRemove
from sexton.model.jobs import Outcome
from sexton.model.nodes import AgentId, NodeSetup
from sexton.protocol.agent import Finished, Started

thorough = examples(150)
HEADER = Header(
    FORMAT, "service", AgentId("spool", 1, 2, ("host", "boot", "pids")), [], NodeSetup()
)

ids = st.integers(0, 2**63 - 1)
records = st.one_of(
    st.builds(SpoolAdd, st.lists(st.tuples(ids, ids), max_size=3)),
    st.builds(SpoolRemove, st.lists(ids, max_size=3)),
    st.builds(Started, ids),
    st.builds(Finished, ids, st.builds(Outcome, value=st.binary(max_size=30))),
)
histories = st.lists(st.lists(records, min_size=1, max_size=3), min_size=1, max_size=5)


def reopen(directory, batches=(), everything=list):
    """Returns what it held, whether it was whole, and the log's size after each batch."""
    with contextlib.closing(Spool(str(directory), 0)) as spool:
        found, sizes = spool.read(), []
        spool.claim(HEADER)
        for batch in batches:
            spool.append(batch, everything)
            sizes.append(Path(directory, "log").stat().st_size)
        return found, spool.whole, sizes


def up_to(place, batches, sizes):
    kept = [batch for batch, size in zip(batches, sizes, strict=True) if size <= place]
    return [record for batch in kept for record in batch]


@thorough
@given(histories, st.integers(0))
def test_a_log_that_was_cut_short_is_whole_unless_it_lost_a_start(batches, place):
    with tempfile.TemporaryDirectory() as directory:
        sizes, log = reopen(directory, batches)[2], Path(directory, "log")
        place %= sizes[-1] + 1
        log.write_bytes(log.read_bytes()[:place])
        kept = up_to(place, batches, sizes)
        # An attempt starts only after its write has ended, so to lose that write is damage.
        lost = [batch for batch, size in zip(batches, sizes, strict=True) if size > place]
        is_whole = not any(type(batch[0]) is SpoolAdd for batch in lost)
        assert reopen(directory, [[Started(1)]])[:2] == (kept, is_whole)
        assert reopen(directory)[:2] == ([*kept, Started(1)], True)


@thorough
@given(histories, st.integers(0), st.integers(1, 255))
def test_damage_anywhere_is_noticed(batches, place, bits):
    """If it were not, the attempts behind it would pass for never begun, and run again."""
    with tempfile.TemporaryDirectory() as directory:
        sizes, log = reopen(directory, batches)[2], Path(directory, "log")
        place %= sizes[-1]
        data = bytearray(log.read_bytes())
        data[place] ^= bits
        log.write_bytes(data)
        assert reopen(directory)[:2] == (up_to(place, batches, sizes), False)


@thorough
@given(st.binary(min_size=16) | st.just(bytes(4096)), st.binary(max_size=30))
def test_noise_is_no_record(log, header):
    with tempfile.TemporaryDirectory() as directory:
        reopen(directory)
        Path(directory, "log").write_bytes(log)
        Path(directory, "agent").write_bytes(header)
        assert reopen(directory)[:2] == ([], False)


def test_a_log_that_is_gone_stays_broken_until_the_spool_is_claimed(tmp_path):
    reopen(tmp_path, [[Started(1)]])
    (tmp_path / "log").unlink()
    with contextlib.closing(Spool(str(tmp_path), 0)) as spool:
        spool.read()
    assert reopen(tmp_path)[:2] == ([], False)


def test_the_log_stays_small(tmp_path):
    batch = [Finished(1, Outcome(value=bytes(30_000)))]
    sizes = reopen(tmp_path, [batch] * 200, lambda: [SpoolAdd([(1, 1)])])[2]
    assert max(sizes) < 2 << 20
    assert reopen(tmp_path)[0][0] == SpoolAdd([(1, 1)])


def test_a_newer_format_is_left_alone(tmp_path):
    reopen(tmp_path)
    (tmp_path / "agent").write_bytes(msgpack.encode({"format": FORMAT + 1}))
    with pytest.raises(SpoolError, match="newer sexton"):
        reopen(tmp_path)


@pytest.mark.parametrize("names", [["log"], ["run.stdout"], ["lock", "notes"]])
def test_a_directory_of_other_files_is_left_alone(tmp_path, names):
    for name in names:
        (tmp_path / name).write_text("mine")
    with pytest.raises(SpoolError, match="holds other files"):
        reopen(tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys(
        names, "mine"
    )


def test_it_is_private(tmp_path):
    tmp_path.chmod(0o755)
    reopen(tmp_path)
    assert tmp_path.stat().st_mode & 0o777 == 0o700
