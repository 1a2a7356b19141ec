"""How a listener takes the callers that wait for it."""

import socket
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from sexton.wire import stream


def test_a_turn_accepts_many_callers_and_more_after_a_busy_one(monkeypatch):
    now, taken, watched = SimpleNamespace(ms=0), [], {}
    monkeypatch.setattr(stream, "time", SimpleNamespace(monotonic=lambda: now.ms / 1000))

    def take(sock):
        now.ms += 3
        taken.append(sock.close())

    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as callers:
        for _ in range(50):
            callers.enter_context(socket.create_connection(listener.getsockname()))
        stream.serve(SimpleNamespace(watch=watched.__setitem__), listener, take, pytest.fail)
        totals = []
        for other_work_ms in (0, 0, 100, 100):
            now.ms += other_work_ms
            watched[listener.fileno()]()
            totals.append(len(taken))
    assert totals == [4, 8, 42, 50]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can tell")
def test_a_caller_that_has_left_is_known_before_its_bytes_are_read():
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            theirs.send(b"hello")
            assert not stream.has_hung_up(ours)
        assert stream.has_hung_up(ours)
