"""Hidden processes, two of ours killed together, damaged files, and a machine that sleeps."""

import contextlib
import os
import signal
import sys
from pathlib import Path

import pytest
from support import cli, interpreters, limits, procs
from support.holdings import kill
from support.remote_agents import LISTEN, end_of
from support.unkillable import needs_root

import sexton

# It sheds its group, its parent and its mark.
ESCAPES = "(trap '' TERM HUP; setsid env -i sleep 600 &)"
HIDING = [
    "unshare",
    "--mount",
    "sh",
    "-c",
    'mount -t proc -o hidepid=2 proc /proc && exec "$@"',
    "sh",
]
# Each process says that it got SIGTERM. The middle one is hidden, and so is the last at first.
HIDDEN_FAMILY = """
import ctypes, os, signal, time
def say(name):
    signal.signal(signal.SIGTERM, lambda *_: os.write(1, name + b" "))
say(b"main")
if os.fork() == 0:
    os.setsid(), say(b"hidden"), ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)
    if os.fork() == 0:
        ctypes.CDLL(None).prctl(4, 1, 0, 0, 0), say(b"below")
        os.mkdir(os.environ["TMPDIR"] + "/ready")
while True:
    time.sleep(600)
"""


@needs_root
@pytest.mark.parametrize("containment", ["subreaper", "namespace"], indirect=True)
def test_processes_that_proc_hides_are_signalled_and_swept(containment):
    limits.run_unprivileged(
        f"""
        with sexton.Pool(1) as pool:
            argv = ["/usr/bin/python3", "-c", {HIDDEN_FAMILY!r}]
            job = pool.options(grace=0.3, timeout=1).command(argv)
            said = job.exception(30).stdout.split()
            assert sorted(said) == [b"below", b"hidden", b"main"], said
        os.rmdir(os.environ["TMPDIR"] + "/ready")
        """,
        HIDING,
    )


@needs_root
def test_a_command_that_hides_itself_can_be_signalled_and_cancelled(containment):
    limits.run_unprivileged(
        """
        hides = "import ctypes, os, time; ctypes.CDLL(None).prctl(4, 0, 0, 0, 0); "
        hides += "os.mkdir(os.environ['TMPDIR'] + '/ready'); time.sleep(600)"
        with sexton.Pool(1) as pool:
            for stop, end in ((sexton.Job.cancel, "cancelled"), (lambda j: j.signal(10), "failed")):
                job = pool.command(["/usr/bin/python3", "-c", hides])
                procs.until(lambda: os.path.exists(os.environ["TMPDIR"] + "/ready"))
                os.rmdir(os.environ["TMPDIR"] + "/ready")
                assert stop(job) and job.wait(30) == end
        """,
        HIDING,
    )


@pytest.mark.parametrize("kind", ["command", "function"])
@pytest.mark.parametrize(
    "victims", [("agent", "keeper"), ("server", "keeper"), ("controller", "agent", "keeper")]
)
def test_an_orphan_with_no_mark_is_gone_before_its_job_is_final(here, kind, victims):
    with sexton.Pool(1, state="state") as pool:
        script = f"{ESCAPES}; exec sleep 600"
        job = pool.command(script) if kind == "command" else pool.submit(os.system, script)
        sleepers, agent = cli.sleepers(2), pool.nodes()[0]["pid"]
        line = [sleepers[0]]
        while line[-1] != agent:
            line.append(procs.parent(line[-1]))
        ours = {"agent": agent, "server": line[-2], "keeper": line[-3]}
        ours["controller"] = procs.parent(agent)
        for signum in (signal.SIGSTOP, signal.SIGKILL):
            for name in victims:
                with contextlib.suppress(ProcessLookupError):  # a survivor has been quicker
                    os.kill(ours[name], signum)
        assert (job.wait(30), job.reason) == ("failed", "lost")
        assert not any(map(procs.alive, sleepers))
        assert pool.command("true").wait(30) == "done" and pool.audit() == []


def test_the_agent_sweeps_for_a_fork_server_that_is_frozen(pool):
    job = pool.command(f"{ESCAPES}; exec sleep 600")
    keeper = procs.parent(cli.sleepers(2)[0])
    os.kill(procs.parent(keeper), signal.SIGSTOP)
    kill(keeper)
    assert isinstance(job.exception(30), sexton.JobLost) and not procs.running("sleep 600")


@pytest.mark.parametrize("lost_too", ["the lock's record", "the journal's start"])
def test_a_job_does_not_run_twice_for_a_spool_that_was_cut_short(service, lost_too):
    controller = service.up("-j1 --name here")
    spool, agent = service.state / "spools/here", service.node("here")["pid"]
    size = (spool / "log").stat().st_size
    if lost_too == "the journal's start":
        os.kill(agent, signal.SIGSTOP)
    job = service.submit("echo >>ran; exec sleep 600")
    if lost_too == "the journal's start":
        kill(controller)
        os.kill(agent, signal.SIGCONT)
    else:
        service.until(job, "running")
        kill(controller)
    cli.sleepers(1)
    kill(agent)
    os.truncate(spool / "log", size)
    if lost_too == "the lock's record":
        os.truncate(spool / "lock", 0)
    service.up()
    assert end_of(service, job) == ("failed", "lost", 1)
    assert Path("ran").read_text() == "\n"


def test_up_sweeps_after_a_crash_although_the_journal_is_damaged(service):
    service.up("-j1")
    service.submit("setsid sleep 600")
    cli.sleepers(1)
    ours = procs.running("import sexton")
    for signum in (signal.SIGSTOP, signal.SIGKILL):
        for pid in ours:
            os.kill(pid, signum)
    procs.until(lambda: not any(map(procs.alive, ours)))
    for name in ("journal.db", "journal.db-wal"):
        (service.state / name).write_bytes(b"damaged" * 1000)
    assert cli.sexton("up").returncode == 2
    assert procs.below() == []


# No test can suspend the machine. So the boot clock jumps, while the monotonic one does not.
SLEPT = """
import os, time
real = time.clock_gettime
def clock_gettime(clock):
    return real(clock) + 1000 * (clock == time.CLOCK_BOOTTIME and os.path.exists({!r}))
time.clock_gettime = clock_gettime
"""


def test_the_fence_counts_the_time_for_which_a_machine_was_suspended(service, tmp_path):
    service.up(f"{LISTEN} --lease 600")
    source = SLEPT.format(str(tmp_path / "slept"))
    python = interpreters.with_preamble(tmp_path, source)
    start = f"{source}\nimport sys; sys.executable = {python!r}; del sys.argv[1:4]\n"
    start += "from sexton.cli.main import main; main()"
    agent = service.agent("far", "-j2", prefix=[sys.executable, "-c", start])
    service.submit("exec sleep 600", "--reentrant")
    service.submit("exec sleep 601")
    cli.sleepers(1), limits.one("sleep 601")
    os.kill(agent.pid, signal.SIGSTOP)  # the keeper must see it alone
    (tmp_path / "slept").touch()
    procs.until(lambda: not procs.running("sleep 600"))
    assert procs.running("sleep 601")
