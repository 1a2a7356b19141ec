"""The kernel gives each call of a range either to the worker or back to the agent."""

import fcntl
import os
from types import SimpleNamespace

import pytest

from sexton.agent.slots import queue as slot_queue
from sexton.contain.channel import ClaimPipe
from sexton.model.jobs import Options
from sexton.model.tasks import CallRange
from sexton.protocol.agent import Assign

STREAM = SimpleNamespace(write=lambda _: None, flush=lambda: None)


def calls(first, count):
    return Assign(first, 1, first, 1, 0, CallRange(b"f", [b"x"] * count), Options())


def spans(assigns):
    return [(each.attempt, each.count) for each in assigns]


@pytest.fixture
def queue():
    queue = slot_queue.SlotQueue(lambda _: None)
    yield queue
    queue.close()


@pytest.mark.parametrize(
    ("claimed", "kept", "taken"),
    [
        (0, [], [(1, 5), (6, 5)]),
        (1, [(1, 1)], [(2, 4), (6, 5)]),
        (5, [(1, 4), (5, 1)], [(6, 5)]),
        (8, [(1, 5), (6, 2), (8, 1)], [(9, 2)]),
        (10, [(1, 5), (6, 4), (10, 1)], []),
    ],
)
def test_taking_back_leaves_the_last_claimed_call_single(queue, claimed, kept, taken):
    pipe = ClaimPipe(queue.open())
    for first in (1, 6):
        queue.add(calls(first, 5), ())
    queue.send(STREAM)
    assert all(map(pipe.claim, range(1, claimed + 1)))
    assert (spans(queue.take_back()), spans(queue.attempts)) == (taken, kept)
    assert not pipe.claim(claimed + 1)


def test_a_small_pipe_gets_one_range_at_a_time(queue, monkeypatch):
    ends = os.pipe()
    fcntl.fcntl(ends[1], fcntl.F_SETPIPE_SZ, 4096)
    os.set_blocking(ends[1], False)
    with monkeypatch.context() as patch:
        patch.setattr(os, "pipe", lambda: ends)
        pipe = ClaimPipe(queue.open())
    for first in (1, 1 + queue.room):
        queue.add(calls(first, queue.room), ())
    queue.send(STREAM)
    assert all(map(pipe.claim, range(1, 1 + queue.room))) and not pipe.claim(1 + queue.room)
    queue.attempts.popleft()
    queue.send(STREAM)
    assert pipe.claim(1 + queue.room)
