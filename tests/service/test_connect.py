"""`sexton.connect`: a pool whose jobs belong to a service."""

import gc
import os
import signal
import socket
import subprocess
from concurrent.futures import wait
from pathlib import Path

import pytest
from support import cli, procs, state_dirs

import sexton
from sexton.client.connection import Connection
from sexton.protocol.client import ToClient
from sexton.wire import frames, greetings


@pytest.fixture
def client(service):
    service.up()
    pool = sexton.connect()
    yield pool
    pool.close(timeout=0)


def test_without_a_service_connect_says_so(service):
    with pytest.raises(ConnectionError, match="sexton up"):
        sexton.connect()


def test_results_errors_and_prints_come_back(client, service, capsys):
    assert list(client.map(abs, range(-3, 0))) == [3, 2, 1]
    with pytest.raises(ZeroDivisionError):
        client.submit(divmod, 1, 0).result()
    assert service.job(4)["error"].startswith("ZeroDivisionError")
    assert client.command("cat", input="in").result().stdout == b"in"
    jobs = [client.submit(print, word) for word in ("one", "two")]
    wait(jobs)
    assert sorted(capsys.readouterr().out.split()) == ["one", "two"]
    assert service.ok(f"logs {jobs[1].id}") == "two\n"
    assert client.submit(os.getcwd).result() == os.getcwd()
    with pytest.raises(KeyError, match="no job 99"):
        client.job(99)


def test_a_new_process_gets_the_results_of_a_dead_client(client):
    dead = state_dirs.python("""
        import os, time, sexton
        def late(data):
            while not os.path.exists("go"):
                time.sleep(0.01)
            return data * 2
        pool = sexton.connect()
        jobs = [pool.submit(late, b"x" * 3_000_000) for _ in range(3)]
        jobs += [pool.submit(divmod, 1, 0), pool.command("echo out")]
        jobs[-1].id
        os.kill(os.getpid(), 9)
    """)
    assert dead.wait(30) == -signal.SIGKILL
    cli.sexton("forget --all")  # which clears away what dead clients left
    third = client.job(3)
    assert not third.done()
    Path("go").touch()
    assert third.result(30) == b"x" * 6_000_000
    jobs = client.jobs()
    assert [job.wait(30) for job in jobs] == ["done", "done", "done", "failed", "done"]
    assert isinstance(jobs[3].exception(), ZeroDivisionError)
    assert jobs[4].result().stdout == b"out\n"


def test_a_job_that_was_looked_up_keeps_its_pool_connected(client, service):
    service.submit(f"{cli.wait_for_file('go')}; echo late")
    job = sexton.connect().job(1)
    gc.collect()
    service.until(1, "running")
    Path("go").touch()
    assert job.result(30).stdout == b"late\n"


def test_an_exit_leaves_jobs_with_the_service(client):
    source = (
        "import sexton; pool = sexton.connect(); [pool.command('sleep 600') for _ in range(50)]"
    )
    assert state_dirs.python(source).wait(30) == 0
    cli.sleepers(2)
    assert {job.state for job in client.jobs()} <= {"queued", "running"}
    assert len(client.jobs()) == 50


@pytest.mark.parametrize("private", [False, True])
def test_futures_ride_out_dead_controllers_and_each_job_runs_once(service, private):
    if not private:
        service.up()
    with sexton.Pool(2, state=service.state) if private else sexton.connect() as pool:
        jobs = []
        for _ in range(5):
            jobs += [pool.submit(state_dirs.note, "starts", len(jobs) + n) for n in range(300)]
            jobs[-290].result(30)
            pool.nodes()
            jobs += [pool.submit(state_dirs.note, "starts", len(jobs) + n) for n in range(100)]
            state_dirs.kill(state_dirs.controller(service.state))
            jobs += [pool.submit(state_dirs.note, "starts", len(jobs) + n) for n in range(10)]
            if not private:
                service.up()
        assert [job.result(30) for job in jobs] == list(range(len(jobs)))
        assert [job.id for job in jobs] == list(range(1, len(jobs) + 1))
        assert pool.audit() == []
    assert sorted(map(int, state_dirs.lines("starts"))) == list(range(len(jobs)))


def test_a_submit_is_one_job_though_the_first_greeting_is_lost(service, monkeypatch):
    listen, faults = Connection._listen, ["hears nothing", "hears only the greeting"]

    def listen_badly(link, sock):
        if not faults:
            return listen(link, sock)
        buffer, decoder, messages = bytearray(), frames.Decoder(ToClient), []
        sock.recv(len(greetings.line("controller")), socket.MSG_WAITALL)
        while not messages:
            buffer += sock.recv(1)
            messages = decoder.take(buffer)
        procs.until(Path("runs").exists)
        if faults.pop(0) == "hears only the greeting":
            link._on_message(messages[0])
        return sock.shutdown(socket.SHUT_RDWR)

    monkeypatch.setattr(Connection, "_listen", listen_badly)
    with sexton.Pool(1, state=service.state) as pool:
        job = pool.command("echo >> runs")
        job.result(30)
    assert (job.id, Path("runs").read_text()) == (1, "\n")


def test_a_cancel_in_the_gap_is_delivered(client, service):
    job = client.command("exec sleep 600")
    (pid,) = cli.sleepers(1)
    state_dirs.kill(state_dirs.controller(service.state))
    assert job.cancel()
    service.up()
    assert job.wait(30) == "cancelled"
    assert not procs.alive(pid)


def test_a_queued_future_rides_out_down_and_up(client, service):
    running = client.options(cpus=2).command("exec sleep 600")
    cli.sleepers(1)
    queued = client.submit(abs, -1)
    assert queued.id == 2
    service.ok("down")
    assert running.wait(30) == "cancelled"
    service.up()
    assert queued.result(30) == 1


def test_clients_take_turns(client):
    many = [client.command(f"echo many >>order; {cli.wait_for_file('go')}") for _ in range(300)]
    assert many[-1].id == 300
    with sexton.connect() as other:
        few = [other.command("echo few >>order") for _ in range(5)]
        assert few[-1].id == 305
        Path("go").touch()
    wait(many)
    assert state_dirs.lines("order")[:100].count("few") == 5


def test_close_ends_its_own_jobs_only(client, service):
    service.submit("exec sleep 600")
    (others,) = cli.sleepers(1)
    looked_up = client.job(1)
    jobs = [client.options(grace="1h").command(state_dirs.STUBBORN) for _ in range(3)]
    cli.sleepers(3)
    client.close(timeout=0.1)
    assert [job.state for job in jobs] == ["cancelled"] * 3
    assert procs.running("sleep 600") == [others]
    assert looked_up.state == service.job(1)["state"] == "running"


def test_ctrl_c_in_a_with_block_cancels(client):
    source = """
        import sexton
        with sexton.connect() as pool:
            pool.command("exec sleep 600").result()
    """
    process = state_dirs.python(source, stderr=subprocess.DEVNULL)
    (pid,) = cli.sleepers(1)
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == -signal.SIGINT
    assert not procs.alive(pid)


def test_a_job_can_be_signalled_and_cancelled_through_another_handle(client, service):
    service.ok("submit -- sleep {} ::: 600 600")
    cli.sleepers(2)
    first, second = client.jobs()
    procs.until(lambda: first.signal("TERM"))
    assert second.cancel()
    assert (first.wait(30), first.reason, second.wait(30)) == ("failed", "signal", "cancelled")
    assert not first.signal("TERM")


def test_large_values_are_kept_until_forgotten(client, service):
    data = os.urandom(20 << 20)
    job = client.submit(bytes.upper, data)
    assert job.result(30) == data.upper()
    assert client.job(job.id).result() == data.upper()
    assert client.job(int(service.ok(f"retry {job.id}"))).result(30) == data.upper()
    procs.until(lambda: service.json("forget --all")["kept"] == 0)
    assert os.listdir(service.state / "blobs") == []
    # A live client keeps its own modules.
    assert all(each.stat().st_size < 5 << 20 for each in (service.state / "incoming").iterdir())


def test_workers_take_the_worker_keywords(client):
    with sexton.connect(initializer=os.umask, initargs=[0o27], max_tasks_per_child=1) as pool:
        assert pool.submit(os.umask, 0).result() == 0o27
        assert len({pool.submit(os.getpid).result() for _ in range(3)}) == 3


def test_status_answers_while_many_jobs_are_queued_ended_and_forgotten(service):
    service.up("-j0")
    count = 30_000
    empty = state_dirs.size(service.state)
    for line, state in (
        (f"submit --range 1-{count} -- true {{}}", "queued"),
        ("cancel --all", "cancelled"),
        ("forget --all", None),
    ):
        with cli.started(line, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                assert 0 <= sum(service.json("status")["jobs"].values()) <= count
            assert process.returncode == 0
        state_dirs.kill(state_dirs.controller(service.state))
        counts = service.json("up")["jobs"]
        assert {name: n for name, n in counts.items() if n} == ({state: count} if state else {})
    assert state_dirs.size(service.state) < empty + 200_000
