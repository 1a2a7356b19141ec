"""After an upgrade in place, processes of sexton 0.1.0 start this code, and talk to it as before.

These tests play the old process. So they spell out its arguments and frames, and share no code with
sexton. That agent takes a worker's frame of any other kind or length for a broken worker.
"""

import contextlib
import marshal
import os
import pickle
import signal
import socket
import sys
from pathlib import Path

import msgspec
import pytest
from support import procs

import sexton

HOME = str(Path(sexton.__file__).parents[1])
MARK = "0123456789ab"
GRACE_S = 5.0


def start(call, end, flags=(), env=None):
    """Runs one of sexton's processes with a socket as descriptor 3, and returns its pid."""
    module = call.partition("(")[0].rpartition(".")[0]
    script = (
        f"import sys; sys.path.insert(0, {HOME!a}); import sexton; del sys.path[0]; "
        f"sys.path += {sys.path!a}; import {module}; {call}"
    )
    argv = [sys.executable, *flags, "-P", "-c", script]
    handed = [(os.POSIX_SPAWN_DUP2, end.fileno(), 3)]
    with end:
        return os.posix_spawn(argv[0], argv, os.environ | (env or {}), file_actions=handed)


class Channel:
    def __init__(self):
        self.socket, self.far_end = socket.socketpair()
        self.socket.settimeout(30)

    def send(self, *frame):
        body = marshal.dumps(frame, 4)
        self.socket.sendall(len(body).to_bytes(4) + body)

    def read(self, size):
        data = b""
        while len(data) < size:
            more = self.socket.recv(size - len(data))
            assert more, "it closed its channel"
            data += more
        return data

    def receive(self):
        return marshal.loads(self.read(int.from_bytes(self.read(4))))


class Slot:
    """A fork server, and the one keeper that it was asked for."""

    def __init__(self, directory, call, flags, has_worker, subreaper=True):
        self.instance, self.blobs = directory / "sexton-0-00ff", directory / "blobs"
        self.instance.mkdir()
        self.blobs.mkdir()
        settings = (str(self.instance), str(self.blobs), subreaper, 1024)
        self.server, self.keeper, self.worker = Channel(), Channel(), Channel()
        marks = {"SEXTON_MARK_00ff": "0" * len(MARK)}
        self.pid = start(call.format(ascii(settings)), self.server.far_end, flags, marks)
        self.tickets = os.pipe()
        os.set_blocking(self.tickets[0], False)
        with self.keeper.far_end as control, self.worker.far_end as calls:
            fds = [control.fileno(), self.tickets[0], *[calls.fileno()] * has_worker]
            socket.send_fds(self.server.socket, [marshal.dumps((MARK, GRACE_S), 4).ljust(64)], fds)
        assert self.server.read(1) == b"."
        kind, pid, _start = self.keeper.receive()
        assert (kind, procs.parent(pid)) == ("hello", self.pid)

    def grant(self, ticket):
        os.write(self.tickets[1], ticket.to_bytes(8))

    def set_up(self, initializer=None, preload=(), max_tasks=None, logs=None):
        kind, pid = self.worker.receive()
        assert (kind, procs.alive(pid)) == ("hello", True)
        env = {b"WORD": b"kept", b"SEXTON_NODE": b"old"}
        path = list(map(os.fsencode, sys.path))
        self.worker.send(env, b"/", path, [b"a.py"], initializer, preload, b"", max_tasks, 0, logs)
        return self.worker.receive()

    def submit(self, ticket, function, *args, cwd=None):
        """`function` is pickled here, unless it is a pickle or names a file."""
        self.grant(ticket)
        code = function if isinstance(function, bytes | tuple) else pickle.dumps(function)
        self.worker.send(ticket, 100 + ticket, 1, code, pickle.dumps((args, {})), True, cwd, False)

    def result(self, ticket):
        kind, echoed, usage, ok, value, error, leftovers, last, printed = self.worker.receive()
        assert (kind, echoed, len(usage), type(error)) == ("result", ticket, 3, str)
        value = pickle.loads(value) if isinstance(value, bytes) else value
        return {"ok": ok, "value": value, "error": error, "leftovers": leftovers, "last": last,
                "printed": printed}  # fmt: skip

    def call(self, ticket, function, *args, **more):
        self.submit(ticket, function, *args, **more)
        return self.result(ticket)

    def ended(self):
        """Returns the ticket, status, leftovers, stdout and stderr."""
        while (frame := self.keeper.receive())[0] != "ended":
            assert (frame[0], len(frame)) in (("sent", 4), ("sweeping", 2))
        _, ticket, returncode, leftovers, _wall_s, error, stdout, stderr, _cpu_s, _peak = frame
        assert error == ""
        return ticket, returncode, leftovers, stdout, stderr

    def close(self):
        for channel in (self.worker, self.keeper, self.server):
            channel.socket.close()
        for fd in self.tickets:
            os.close(fd)
        assert os.waitpid(self.pid, 0)[1] == 0


@pytest.fixture
def workers(tmp_path):
    with contextlib.ExitStack() as stack:

        def slot(preload=None):
            call = f"sexton.worker.main.serve_forks({{}}, {preload!a})"
            return stack.enter_context(contextlib.closing(Slot(tmp_path, call, [], True)))

        yield slot


def test_a_worker_serves_calls(workers):
    slot = workers()
    assert slot.set_up() == ("ready",)
    plain = {"ok": True, "error": "", "leftovers": 0, "last": False, "printed": None}
    assert slot.call(1, divmod, 7, 2) == plain | {"value": (3, 1)}
    assert slot.call(2, os.getenv, "WORD")["value"] == "kept"
    assert slot.call(3, os.getenv, "SEXTON_JOB")["value"] == "103"
    assert slot.call(4, os.getcwd, cwd=b"/usr")["value"] == "/usr"

    failed = slot.call(5, int, "x")
    assert (failed["ok"], type(failed["value"])) == (False, ValueError)
    assert "invalid literal" in failed["error"]
    failed = slot.call(6, b"no pickle")
    assert (failed["ok"], failed["value"]) == (False, None)
    assert "could not be unpickled" in failed["error"]
    assert "be pickled" in slot.call(7, socket.socket)["error"].splitlines()[0]

    name, size = slot.call(8, bytes, 100_000)["value"]
    assert (name, size) == ("8.result", (slot.blobs / name).stat().st_size)
    slot.submit(9, sexton.report, "half")
    kind, ticket, value = slot.worker.receive()
    assert (kind, ticket, pickle.loads(value)) == ("report", 9, "half")
    assert slot.result(9)["ok"]

    # The agent took this ticket back, so the call is passed over.
    slot.worker.send(10, 110, 1, pickle.dumps(os.abort), pickle.dumps(((), {})), True, None, False)
    left = slot.call(11, os.system, "sleep 600 &")
    assert (left["leftovers"], left["last"]) == (1, True)
    slot.keeper.send("stop", 0, GRACE_S)
    assert slot.ended()[0] == 0
    assert procs.running("sleep 600") == []


def test_a_worker_takes_an_initializer_a_preload_and_logs(workers, tmp_path):
    slot = workers((("colorsys",), b"/", list(map(os.fsencode, sys.path)), 7))
    initializer = pickle.dumps((os.mkdir, (f"{tmp_path}/made",), None))
    logs = (f"{tmp_path}/{MARK}.stdout", f"{tmp_path}/{MARK}.stderr")
    assert slot.set_up(initializer, ("colorsys",), 2, logs) == ("ready",)
    assert (tmp_path / "made").is_dir()
    assert slot.call(1, print, "said")["printed"] == (b"said\n", b"")
    last = slot.call(2, eval, "'colorsys' in __import__('sys').modules")
    assert (last["value"], last["last"]) == (True, True)


def test_a_worker_whose_initializer_fails_is_broken(workers):
    kind, trace = workers().set_up(pickle.dumps((int, ("x",), None)))
    assert (kind, "invalid literal" in trace) == ("broken", True)


def test_a_worker_is_stopped_in_a_call(workers, tmp_path):
    slot = workers()
    slot.set_up()
    slot.submit(1, exec, f"open('{tmp_path}/begun', 'w').close(); __import__('time').sleep(600)")
    procs.until((tmp_path / "begun").exists)
    slot.keeper.send("stop", 0, GRACE_S)
    assert slot.ended()[:3] == (0, -signal.SIGTERM, 0)
    assert slot.worker.socket.recv(1) == b""


@pytest.mark.parametrize("subreaper", [True, False])
def test_a_keeper_serves_commands(tmp_path, subreaper):
    call = "sexton.contain.forkserver.serve{}"
    with contextlib.closing(Slot(tmp_path, call, ["-S"], False, subreaper)) as slot:

        def run(ticket, base, script, stdin=None):
            slot.grant(ticket)
            argv, env = [b"sh", b"-c", script], {b"SEXTON_JOB": b"%d" % ticket}
            slot.keeper.send("run", base, ticket, argv, stdin, b"/usr", env, GRACE_S, True, False)

        base = {b"PATH": os.environb[b"PATH"], b"WORD": b"kept"}
        run(1, base, b"cat; echo $WORD $SEXTON_JOB; pwd >&2; exit 3", b"in ")
        assert slot.ended() == (1, 3, 0, b"in kept 1\n", b"/usr\n")
        run(2, None, b"head -c 20000 /dev/zero; sleep 600 &")
        assert slot.ended() == (2, 0, 1, ("2.stdout", 20000), b"")
        for ticket, order, signum in [
            (3, ("signal", 3, int(signal.SIGUSR1)), signal.SIGUSR1),
            (4, ("stop", 4, GRACE_S), signal.SIGTERM),
        ]:
            run(ticket, None, b"exec sleep 600")
            procs.until(lambda: "sleep 600" in map(procs.command, procs.below()))
            slot.keeper.send("measure", ticket, 0)
            kind, echoed, size = slot.keeper.receive()
            assert (kind, echoed, size > 0) == ("measured", ticket, True)
            slot.keeper.send(*order)
            assert slot.ended()[:2] == (ticket, -signum)


def test_the_engines_answer_a_controller(tmp_path):
    channel = Channel()
    pid = start("sexton.mains.engines.main(3)", channel.far_end)

    def ask(number, stop_mode):
        setup = [None, 10000, None, None, [], [], [], 600.0, b"/"]
        command = [b"sh", b"-c", b'echo "$0 $1"; exit 5']
        env = {b"PATH": os.environb[b"PATH"]}
        request = ["local", 1, None, setup, [], None, [], [], command, "3.11", env, b"/"]
        allocation = ["sexton-0a-1", str(tmp_path), request]
        body = msgspec.msgpack.encode([[number, stop_mode, "sexton-0a-", [allocation]]])
        channel.socket.sendall(len(body).to_bytes(4) + body)
        [reply] = msgspec.msgpack.decode(channel.read(int.from_bytes(channel.read(4))))
        assert reply[:2] == [number, ""]
        return reply

    with channel.socket:
        (tmp_path / "ticket").write_text("{}\n")
        engine_id = ask(1, "submit")[2]
        procs.until(lambda: ask(2, "poll")[3]["sexton-0a-1"][:2] == [engine_id, "gone"])
        assert "status 5" in ask(3, "poll")[3]["sexton-0a-1"][2]
        assert (tmp_path / "log").read_text() == "0 -\n"
    os.waitpid(pid, 0)
