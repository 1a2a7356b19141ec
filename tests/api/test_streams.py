"""Streams: every value, in order, with back-pressure."""

import asyncio
import contextlib
import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import scripts, state_dirs
from support.holdings import LISTEN, join
from support.state_dirs import lines

import sexton


def count(end=None):
    try:
        for number in itertools.islice(itertools.count(), end):
            state_dirs.note("made", number)
            yield number
        return "returned"
    finally:
        state_dirs.note("ends", os.getpid())


async def count_async(end):
    try:
        for number in range(end):
            await asyncio.sleep(0)
            yield number
    finally:
        state_dirs.note("ends", "async")


@pytest.mark.parametrize("inline", [False, True])
def test_every_value_and_then_the_end(here, inline):
    def fails():
        yield from (1, bytes(20 << 20), None)
        raise KeyError("late")

    async def read(stream):
        async with stream:
            return [value async for value in stream]

    with sexton.Pool(1, inline=inline) as pool:
        stream = pool.stream(count, pool.submit(abs, -300))
        assert (list(stream), stream.job.result()) == (list(range(300)), "returned")
        assert asyncio.run(read(pool.stream(count_async, 40))) == list(range(40))
        with pool.stream(count_async, 10**6) as stream:
            assert next(stream) == 0
        assert (stream.job.state, lines("ends")[1:], list(stream)) == ("done", ["async"] * 2, [])
        stream = pool.stream(fails)
        assert list(itertools.islice(stream, 3)) == [1, bytes(20 << 20), None]
        with pytest.raises(KeyError, match="late"):
            next(stream)


def test_it_waits_for_its_reader_lends_its_cpu_and_keeps_its_worker_when_closed(here):
    with sexton.Pool(1) as pool:
        with pool.stream(count) as stream:
            assert pool.submit(abs, -1).result(30) == 1
            assert (len(lines("made")), next(stream)) == (16, 0)
        assert (stream.job.state, len(lines("made"))) == ("done", 16)
        assert int(lines("ends")[0]) in [worker["pid"] for worker in pool.workers()]
        dropped = pool.stream(count).job
        assert dropped.wait(30) == "done"
        with pytest.raises(ValueError, match="cannot run again"):
            pool.options(retries=1).stream(count)


def test_a_crash_loses_no_value_that_was_yielded(pool):
    def crashes():
        yield from range(5)
        signal.raise_signal(signal.SIGKILL)

    stream = pool.stream(crashes)
    stream.job.wait(30)
    assert list(itertools.islice(stream, 5)) == list(range(5))
    with pytest.raises(sexton.JobCrashed):
        next(stream)


def test_the_end_of_the_pool_does_not_wait_for_ever_and_cuts_nothing_in_silence(here, monkeypatch):
    monkeypatch.setattr("sexton.client.stream._LAST_ROOM", (100, 1 << 20))
    with sexton.Pool(2) as pool:
        short, endless = pool.stream(count, 50), pool.stream(count)
    assert list(short) == list(range(50))
    with pytest.raises(sexton.JobError, match="closed after 100 values, by the end of its pool"):
        list(endless)


def test_an_error_in_the_pools_block_ends_a_stream_at_once(here):
    with contextlib.suppress(KeyError), sexton.Pool(1) as pool:
        stream, needed = pool.stream(count), pool.stream(count, 30)
        later = pool.submit(len, needed.job)
        raise KeyError(next(stream))
    assert (stream.job.state, len(lines("made")) < 100) == ("done", True)
    assert later.result() == len("returned")
    with pytest.raises(sexton.JobError, match="the end of its pool"):
        list(stream)


def test_so_does_the_end_of_the_program(here):
    program = """
import itertools, sexton
def count():
    try:
        for number in itertools.count():
            yield number
    finally:
        print(number < 100)
stream = sexton.Pool(1).stream(count)
next(stream)
"""
    assert subprocess.check_output([sys.executable, "-c", program]) == b"True\n"


def test_in_a_nested_job(here):
    with sexton.Pool(1) as pool:
        assert pool.submit(lambda: sum(sexton.current_pool().stream(count, 40))).result(30) == 780


def test_with_a_key_it_is_replayed(here):
    for _ in range(2):
        with sexton.Pool(1, state="state") as pool:
            assert list(pool.options(key="whole").stream(count, 30)) == list(range(30))
            with pool.options(cache=True).stream(count) as closed:
                assert list(itertools.islice(closed, 3)) == [0, 1, 2]
        assert len(lines("ends")) == 2
    with sexton.Pool(1, state="state") as pool, pytest.raises(sexton.JobError, match="earlier"):
        list(pool.options(cache=True).stream(count))


def test_on_another_node_it_outlives_the_controller_and_with_a_key_its_reader(service):
    pid = service.up(f"-j0 {LISTEN}")
    with sexton.connect() as pool:
        join(service, pool, ["far"])
        stream = pool.stream(count, 100)
        first = list(itertools.islice(stream, 30))
        state_dirs.kill(pid)
        service.up("")
        assert first + list(stream) == list(range(100))
    source = """
        import os, time
        def slow():
            yield from range(3)
            while not os.path.exists("go"):
                time.sleep(0.01)
            yield from range(3, 40)
        stream = sexton.connect().options(key="k").stream(slow)
        print(stream.job.id and "submitted", flush=True)
        print(list(stream) if os.path.exists("second") else next(stream), flush=True)
    """
    assert scripts.run(source)[0] == "submitted\n0\n"
    Path("second").touch()
    with scripts.start(source) as second:
        assert second.stdout.readline() == "submitted\n"
        Path("go").touch()
        assert second.stdout.readline() == f"{list(range(40))}\n"
