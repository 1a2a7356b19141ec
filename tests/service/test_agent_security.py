"""Who gets in at the controller's port, and what a bad peer can do there."""

import contextlib
import json
import os
import socket
import ssl
import subprocess
from pathlib import Path

import msgspec
import pytest
from support import cli, procs
from support.remote_agents import LISTEN, patched

from sexton.agent.spool import read_header
from sexton.model.nodes import AgentId, NodeInfo
from sexton.protocol import agent as ap
from sexton.wire import frames, greetings, tls

JOIN = ap.Join(NodeInfo("guest", AgentId("spool", 1, 1, ("host", "boot", "pids")), 0), [])
HELLO = greetings.line("agent") + frames.encode([JOIN])


def access_of(service):
    return tls.read_access(str(service.state / "access.json"))


def context_with(service, identity):
    if identity is None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.load_verify_locations(cadata=access_of(service).controller_certificate)
        return context
    trusted = access_of(service).controller_certificate
    return tls.context(identity, trusted, server=False, private_directory=".")


def answer_to(service, context, data):
    """All that the controller says until it closes the connection."""
    sock = socket.create_connection(("127.0.0.1", access_of(service).port), 30)
    heard = b""
    sock = context.wrap_socket(sock) if context else sock
    with sock, contextlib.suppress(ssl.SSLError, ConnectionError):
        sock.sendall(data)
        while piece := sock.recv(1 << 16):
            heard += piece
    return heard


def run_agent(service, /, **changes):
    access = json.loads((service.state / "access.json").read_text()) | changes
    Path("changed.json").touch(0o600)
    Path("changed.json").write_text(json.dumps(access, default=msgspec.to_builtins))
    done = cli.sexton("agent --access changed.json")
    assert b"Traceback" not in done.stderr
    return done.returncode, done.stderr.decode()


def tcp_sockets(pid):
    tables = [Path(f"/proc/{pid}/net/{name}") for name in ("tcp", "tcp6")]
    rows = [
        row.split() for path in tables if path.exists() for row in path.read_text().splitlines()
    ]
    held = set()
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            held.add(os.readlink(fd))
    return [row[3] for row in rows if f"socket:[{row[9]}]" in held]


def test_without_the_key_nothing_is_said_or_heard(service):
    service.up(LISTEN)
    for context in (None, context_with(service, None), context_with(service, tls.new_keys().agent)):
        assert b"sexton 1" not in answer_to(service, context, HELLO)
    assert service.json("nodes") == []
    right = context_with(service, access_of(service).agent)
    assert answer_to(service, right, HELLO + b"\xff" * 4).startswith(greetings.line("controller"))


def test_an_agent_with_the_wrong_keys_says_so_and_ends(service):
    service.up(LISTEN)
    other = tls.new_keys()
    for change in (
        {"agent": other.agent},
        {"controller_certificate": other.controller.certificate},
    ):
        status, words = run_agent(service, **change)
        assert status == 2
        assert "not for the service" in words
    assert service.json("nodes") == []


def test_a_bad_access_file_gets_a_clear_message(service):
    service.up(LISTEN)
    for change in ({"hosts": []}, {"port": 70000}, {"service": "../x"}, {"agent": None}):
        status, words = run_agent(service, **change)
        assert (status, "is no access file" in words) == (2, True)
    status, words = run_agent(service, agent={"key": "x", "certificate": "y"})
    assert (status, "are damaged" in words) == (2, True)
    os.chmod("changed.json", 0o640)
    status, words = run_agent(service)
    assert (status, "chmod 600" in words) == (2, True)


def test_versions_are_compared_at_the_handshake(service):
    service.up(LISTEN)
    newer = patched("from sexton.wire import greetings as g; g.PROTOCOL, g.VERSION = 99, '9.9'")
    agent = service.agent("far", prefix=newer, wait=False, stderr=subprocess.PIPE)
    assert agent.wait(30) == 2
    log = service.state / "service.log"
    for words in (agent.stderr.read().decode(), procs.until(log.read_text)):
        assert "sexton 9.9" in words
        assert f"sexton {greetings.VERSION}" in words
    assert service.json("nodes") == []


def test_a_bad_frame_closes_only_its_connection(service, tmp_path):
    controller = service.up(LISTEN)
    service.agent("far")
    job = service.submit(cli.wait_for_file("go"))
    service.until(job, "running")
    context = context_with(service, access_of(service).agent)
    bad = [
        b"\xff\xff\xff\xff",
        b"\0\0\0\0",
        b"\0\0\0\3abc",
        b"\0\0\0\5\xdd\xff\xff\xff\xff",
        frames.encode([ap.Leave("kill")]),
        frames.encode([ap.ReadFile("../keys.json", 0)]),
        frames.encode([ap.Left(), ap.Started(1)]),
        frames.encode([JOIN, JOIN]),
    ]
    for data in bad:
        for start in (greetings.line("agent"), HELLO):
            assert b"PRIVATE" not in answer_to(service, context, start + data)
    answer_to(service, context, greetings.line("client"))
    answer_to(service, context, b"x" * 200)
    with socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout(30)
        sock.connect(json.loads((service.state / "lock").read_text())["socket"])
        sock.sendall(greetings.line("client") + bad[0])
        while sock.recv(1 << 16):
            pass
    (tmp_path / "go").touch()
    service.ok(f"wait {job}")
    assert service.json("status")["controller"]["pid"] == controller
    assert [each["type"] for each in service.events() if each.get("node") == "far"].count(
        "join"
    ) == 1


def test_a_join_that_a_later_one_overtook_is_dropped(service, tmp_path):
    service.up(LISTEN)
    context = context_with(service, access_of(service).agent)
    plain = socket.create_connection(("127.0.0.1", access_of(service).port), 30)
    with context.wrap_socket(plain) as early:
        early.sendall(greetings.line("agent"))
        assert early.recv(1 << 16) == greetings.line("controller")
        service.agent("far", "-j1 --spool spool")
        job = service.submit(f"echo >> runs; {cli.wait_for_file('go')}")
        service.until(job, "running")
        early.sendall(frames.encode([ap.Join(NodeInfo("far", read_header("spool").agent, 0), [])]))
        assert early.recv(1 << 16) == b""
    (tmp_path / "go").touch()
    service.ok(f"wait {job}")
    assert (tmp_path / "runs").read_text() == "\n"


def test_silent_strangers_keep_no_agent_out(service):
    service.up(LISTEN)
    with contextlib.ExitStack() as stack:
        for _ in range(100):
            stack.enter_context(socket.create_connection(("127.0.0.1", access_of(service).port)))
        service.agent("far")
        service.ok(f"wait {service.submit('true')}")


def test_no_tcp_port_unless_asked(service):
    service.up()
    service.submit("sleep 600")
    cli.sleepers(1)
    assert [state for pid in procs.below() for state in tcp_sockets(pid)] == []
    assert not (service.state / "access.json").exists()


def test_secrets_stay_in_private_files(service, tmp_path, temporary):
    service.ok(f"up {LISTEN}", umask=0)
    agent = service.agent("far", "--spool spool", umask=0)
    service.submit("sleep 600")
    [sleeper] = cli.sleepers(1)
    for path in ("state", "state/access.json", "state/keys.json", "spool"):
        assert (tmp_path / path).stat().st_mode & 0o077 == 0
    secret = access_of(service).agent.key.splitlines()[1].encode()
    places = [
        Path(f"/proc/{pid}/{name}") for pid in procs.below() for name in ("cmdline", "environ")
    ]
    places += [
        path for top in (temporary, "spool") for path in Path(top).rglob("*") if path.is_file()
    ]
    assert [path for path in places if secret in path.read_bytes()] == []
    assert tcp_sockets(agent.pid) == ["01"]  # established, and none that listens
    assert tcp_sockets(sleeper) == []


def test_an_agent_dials_again_if_the_link_dies_before_its_welcome(service):
    service.up(LISTEN)
    service.ok("down")
    keys = msgspec.json.decode((service.state / "keys.json").read_bytes(), type=tls.Keys)
    own = tls.context(keys.controller, keys.agent.certificate, server=True, private_directory=".")
    hasty = patched("from sexton.agent import reconnect; reconnect._GREETING_S = 2")
    with socket.create_server(("127.0.0.1", access_of(service).port)) as listener:
        listener.settimeout(30)
        service.agent("far", prefix=hasty, wait=False)
        with own.wrap_socket(listener.accept()[0], server_side=True) as first:
            first.sendall(greetings.line("controller"))
            listener.accept()[0].close()


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="its keys go through a file")
def test_keys_load_although_a_cleaner_has_removed_the_run_directory(tmp_path):
    keys, gone = tls.new_keys(), str(tmp_path / "gone")
    context = tls.context(
        keys.agent, keys.controller.certificate, server=False, private_directory=gone
    )
    assert context.cert_store_stats()["x509"] == 1
