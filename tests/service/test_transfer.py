"""Output and large values cross the link with no shared file system, and delay no kill."""

import hashlib
import os
import random
from pathlib import Path

import pytest
from support import cli, procs
from support.networks import needs_root, network  # noqa: F401
from support.remote_agents import LISTEN, end_of, kill

import sexton

pytestmark = needs_root
LARGE = 40 << 20  # more than any frame holds, and over a minute of the slow link
SLOW = "4mbit"


@pytest.fixture
def stranger(service, tmp_path, monkeypatch):
    """An agent that sees neither the state directory nor the client's own. Gives its spool."""
    service.up(LISTEN)
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    script = f"""
        cd {tmp_path}
        cp state/access.json copy.json
        mount -t tmpfs tmpfs {tmp_path}/state
        mv copy.json state/access.json
        mount -t tmpfs tmpfs work
        exec "$@"
    """
    prefix = ["unshare", "--mount", "sh", "-ec", script, "sh"]
    service.agent("far", f"-j2 --spool {tmp_path}/spool", prefix=prefix)
    (tmp_path / "work/mine").mkdir()
    monkeypatch.chdir(tmp_path / "work/mine")
    return tmp_path / "spool"


def test_large_arguments_results_and_output(service, stranger):
    data = random.randbytes(LARGE)
    state, closed_over = service.state, data[: 1 << 20]

    def turn(given):
        print("x" * 200_000)
        return given[::-1], closed_over, os.listdir(state)

    def fail():
        raise ValueError(closed_over)

    with sexton.connect() as pool:
        job = pool.submit(turn, data)
        echo = pool.command("cat; echo err >&2", input=data)
        assert (job.result(60) == (data[::-1], closed_over, ["access.json"])) is True
        assert (echo.result(60).stdout == data, echo.result().stderr) == (True, b"err\n")
        assert pool.submit(fail).exception(60).args == (closed_over,)
    assert service.ok(f"logs {job.id}") == "x" * 200_000 + "\n"
    procs.until(lambda: not list(stranger.glob("blobs/*.stdout")))
    # A result may be the next job's argument, so the node keeps it. It keeps no exception.
    procs.until(lambda: len(list(stranger.glob("blobs/*.result"))) == 1)


def test_a_directory_that_was_asked_for_must_be_there(service, stranger):
    job = service.submit("true", "--cwd .")
    assert end_of(service, job) == ("failed", "exit", 1)
    assert "cannot enter the directory" in service.job(job)["error"]


@pytest.mark.parametrize("kind", ["command", "function"])
def test_logs_follows_a_running_job(service, stranger, tmp_path, kind):
    script = f"echo first; {cli.wait_for_file(tmp_path / 'go')}; seq 100000"
    with sexton.connect() as pool:
        job = pool.command(script) if kind == "command" else pool.submit(os.system, script)
        with cli.started(f"logs -f {job.id}") as follower:
            try:
                assert cli.read_line(follower.stdout) == b"first\n"
            finally:
                (tmp_path / "go").touch()
            assert follower.stdout.read().split() == [b"%d" % (n + 1) for n in range(100000)]
            assert follower.wait(30) == 0


def partial(directory):
    """Waits until a transfer into the directory is under way."""
    return procs.until(lambda: next(Path(directory).glob("*.part"), None))


@pytest.mark.parametrize("what", ["argument", "result", "output"])
def test_a_kill_does_not_wait_for_a_transfer(service, network, what):  # noqa: F811
    network.up("--lease 60")
    network.agent("far", "-j2 --spool spool")
    bystander = service.submit("sleep 600")
    cli.sleepers(1)
    network.throttle("far", SLOW)
    with sexton.connect() as pool:
        if what == "argument":
            job = pool.submit(len, bytes(LARGE))
        elif what == "result":
            job = pool.submit(bytes, LARGE)
        else:
            job = pool.command(f"head -c {LARGE} /dev/zero")
        part = partial("spool/blobs" if what == "argument" else "state/blobs")
        service.ok(f"kill {bystander}")
        assert part.exists()
        job.kill()
        assert job.wait(40) == "cancelled"
        assert pool.options(cpus=2).submit(abs, -1).result(40) == 1
    if what == "output":
        assert 0 < len(service.ok(f"logs {job.id}")) < LARGE
        assert "cut short" in service.job(job.id)["error"]
    assert not list(Path("state/blobs").glob("*.part"))
    assert [each["type"] for each in service.events()].count("join") == 1


@pytest.mark.parametrize("victim", ["controller", "agent"])
def test_a_transfer_goes_on_after_a_crash(service, network, victim):  # noqa: F811
    controller = network.up("")
    agent = network.agent("far", "--spool spool")
    network.throttle("far", SLOW)
    job = service.submit(f"head -c {LARGE} /dev/urandom | tee sent")
    partial("state/blobs")
    if victim == "controller":
        kill(controller)
        network.up("")
    else:
        kill(agent.pid)
        network.agent("far", "--spool spool")
    network.throttle("far", "10gbit")
    assert end_of(service, job) == ("done", None, 1)
    received, sent = cli.sexton(f"logs {job}").stdout, Path("sent").read_bytes()
    assert hashlib.sha256(received).digest() == hashlib.sha256(sent).digest()
