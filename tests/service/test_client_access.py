"""The key for clients: what it admits, and what is said of a bad access file."""

import json
import os
import resource
import socket
import stat
from pathlib import Path

import msgspec
import pytest
from support import cli, pages, scripts
from support.remote_agents import LISTEN, kill

import sexton
from sexton.store import state_dir
from sexton.wire import tls, tls_socket


def write(name, content, mode=0o600):
    text = content if isinstance(content, str) else json.dumps(content, default=msgspec.to_builtins)
    Path(name).write_text(text)
    os.chmod(name, mode)
    return name


def refusal(line):
    done = cli.sexton(line)
    assert (done.returncode, done.stderr.count(b"\n")) == (2, 1), done.stderr
    return done.stderr.decode()


def read(service, name):
    return json.loads((service.state / name).read_text())


def test_each_key_gives_only_its_own_rights(service):
    service.state.mkdir(0o700)
    released = msgspec.to_builtins(tls.new_keys())
    del released["client"]
    write("state/keys.json", released)
    service.up(LISTEN)
    agents, clients = read(service, "access.json"), read(service, "client.json")
    assert (agents["agent"], "client" in agents) == (released["agent"], False)
    assert agents["controller_certificate"] == released["controller"]["certificate"]
    assert stat.S_IMODE((service.state / "client.json").stat().st_mode) == 0o600

    as_client = write("a.json", clients | {"client": agents["agent"]})
    assert "not the one for clients" in refusal(f"submit --access {as_client} -- true")
    as_agent = write("b.json", agents | {"agent": clients["client"]})
    assert "not the one for agents" in refusal(f"agent --access {as_agent}")
    assert "use access.json" in refusal("agent --access state/client.json")
    assert service.json("list --access state/client.json") == service.json("nodes") == []


def test_a_bad_access_file_gets_its_cause_and_the_next_step(service, monkeypatch):
    service.up(LISTEN)
    good, other = read(service, "client.json"), tls.new_keys()
    for path, words in {
        "state/access.json": "for agents; use client.json",
        "missing.json": "No such file .* writes one, client.json",
        write("open.json", good, 0o644): "chmod 600",
        write("cut.json", json.dumps(good)[:200]): "is no access file",
        write("keys.json", good | {"client": {"key": "x", "certificate": "y"}}): "are damaged",
    }.items():
        with pytest.raises(ValueError, match=words):
            sexton.connect(access=path)
    monkeypatch.setattr(tls_socket, "CONNECT_TIMEOUT_S", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as silent, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for port, words in ((silent, "no answer"), (closed, "refused")):
            with pytest.raises(ConnectionError, match=f"{words}; .*--listen"):
                sexton.connect(access=write("port.json", good | {"port": port.getsockname()[1]}))
    monkeypatch.setattr(tls_socket, "CONNECT_TIMEOUT_S", 30)
    for change in ({"client": other.agent}, {"controller_certificate": other.agent.certificate}):
        with pytest.raises(ConnectionError, match="not for the service"):
            sexton.connect(access=write("other.json", good | change))
    assert "not for the service" in refusal("list --access other.json")
    assert "chmod 600" in refusal("down --access open.json")
    assert "give only one" in refusal("status --state state --access state/client.json")
    monkeypatch.setenv("SEXTON_ACCESS", "missing.json")
    assert "missing.json" in refusal("status")
    service.ok("status --state state")


def test_a_function_waits_for_a_node_with_its_clients_python(service):
    service.up("-j1 --listen 127.0.0.1:0")
    stdout, stderr = scripts.run("""
        import sys
        from sexton import connect

        sys.version_info = (3, 1, *sys.version_info[2:])
        pool = connect(access="state/client.json")
        pool.submit(abs, -1)
        print(pool.command("echo hi").result().stdout)
    """)
    assert (stdout, "each call will wait: it needs Python 3.1 " in stderr) == ("b'hi\\n'\n", True)
    assert "needs Python 3.1 " in service.job(1)["why"]


def test_the_page_and_unread_results_follow_a_restart(service, monkeypatch):
    controller = service.up("-j1 --listen 127.0.0.1:0")
    monkeypatch.setenv("SEXTON_ACCESS", "state/client.json")
    with sexton.connect() as pool:
        job = pool.submit(bytes, 2_000_000)
    with pages.server() as page:
        assert json.loads(page.ask("/api/overview")[1])["jobs"]["done"] == 1
        kill(controller)
        assert page.ask("/api/overview")[0] == 503
        with pytest.raises(ConnectionError, match="cannot reach"):
            job.result()
        service.up("")
        assert [page.ask(f"/api/{name}")[0] for name in ("overview", "timeline")] == [200, 200]
    assert job.result() == bytes(2_000_000)


def test_an_upload_that_does_not_fit_costs_only_its_own_job(service):
    controller = service.up("-j1 --listen 127.0.0.1:0")
    resource.prlimit(controller, resource.RLIMIT_FSIZE, (8 << 20, 8 << 20))
    with sexton.connect(access="state/client.json") as pool:
        large, small = (pool.submit(len, bytes(size << 20)) for size in (10, 1))
        assert "cannot store its files: File too large" in str(large.exception())
        assert small.result() == pool.submit(len, bytes(1 << 20)).result() == 1 << 20
    assert list((service.state / "incoming").iterdir()) == []


def test_a_lock_that_does_not_reach_other_machines_proves_no_death(service, monkeypatch):
    service.state.mkdir(0o700)
    address = {"socket": "gone", "pid": 1, "start": 1, "machine": ["far", "", ""], "client": None}
    write("state/lock", address)
    with pytest.raises(ConnectionError, match="has died on far"):
        sexton.connect()
    monkeypatch.setattr(state_dir, "_has_local_locks", lambda _: True)
    with pytest.raises(ConnectionError, match=r"runs on far .* if it has died there, remove"):
        sexton.connect()
    os.unlink("state/lock")
