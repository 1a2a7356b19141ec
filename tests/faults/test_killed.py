"""Each of sexton's processes is killed in turn, under a service and under a pool with a journal."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from support import cli, procs, state_dirs

import sexton


@pytest.fixture(params=["service", "private"])
def kind(request):
    return request.param


@pytest.fixture
def mend(service, kind):
    """A private pool mends itself."""
    return service.up if kind == "service" else lambda: None


@pytest.fixture
def pool(service, kind, mend):
    mend()
    pool = sexton.connect() if kind == "service" else sexton.Pool(2, state=service.state)
    yield pool
    pool.close(timeout=0)


def stubborn(pool):
    """Returns the job, its processes, and its keeper."""
    job = pool.options(grace=0.1).command(f"echo $PPID >keeper; {state_dirs.STUBBORN}")
    pids = cli.sleepers(2)
    procs.until(lambda: job.state == "running")
    return job, pids, int(state_dirs.lines("keeper")[0])


def assert_whole(pool):
    assert pool.options(cpus=2).submit(abs, -1).result(30) == 1
    assert pool.audit() == []


def test_a_worker(pool):
    def work():
        subprocess.Popen(["setsid", "sleep", "600"])
        state_dirs.note("pid", os.getpid(), "never")

    job, bystander = pool.submit(work), pool.submit(state_dirs.note, "other", 1, "go")
    (daemon,) = cli.sleepers(1)
    state_dirs.kill(int(procs.until(lambda: state_dirs.lines("pid"))[0]))
    with pytest.raises(sexton.JobCrashed, match="SIGKILL"):
        job.result(30)
    assert not procs.alive(daemon)
    Path("go").touch()
    assert bystander.result(30) == 1
    assert_whole(pool)


def test_a_keeper(pool):
    job, pids, keeper = stubborn(pool)
    state_dirs.kill(keeper)
    with pytest.raises(sexton.JobLost, match="not reentrant"):
        job.result(30)
    assert not any(map(procs.alive, pids))
    assert_whole(pool)


@pytest.mark.parametrize("everything", [False, True])
def test_the_agent_or_everything(pool, mend, everything):
    job, pids, _ = stubborn(pool)
    again = pool.options(reentrant=True).submit(state_dirs.note, "starts", "again", "go")
    queued = pool.submit(state_dirs.note, "starts", "queued")
    procs.until(lambda: state_dirs.lines("starts") and queued.id)
    state_dirs.kill(*(state_dirs.ours() if everything else [pool.nodes()[0]["pid"]]))
    Path("go").touch()
    mend()
    assert (job.wait(30), job.reason) == ("failed", "lost")
    assert not any(map(procs.alive, pids))
    assert (again.result(30), queued.result(30)) == ("again", "queued")
    assert state_dirs.lines("starts").count("queued") == 1
    assert_whole(pool)


def test_the_controller(pool, mend, service):
    job, pids, _ = stubborn(pool)
    state_dirs.kill(state_dirs.controller(service.state))
    mend()
    assert pool.submit(abs, -1).result(30) == 1
    assert (job.state, all(map(procs.alive, pids))) == ("running", True)
    job.kill()
    assert job.wait(30) == "cancelled"
    assert not any(map(procs.alive, pids))
    assert_whole(pool)


@pytest.mark.parametrize("agent_too", [False, True])
def test_a_job_that_ends_in_the_gap_keeps_its_result(service, agent_too):
    controller = service.up()
    agent = service.node("here")["pid"]
    script = "echo {} >>starts; until [ -e go{} ]; do sleep 0.01; done; echo result{}"
    service.ok("submit --range 1-4 --shell --", script)
    procs.until(lambda: len(state_dirs.lines("starts")) == 2)
    state_dirs.kill(controller)
    assert "sexton up" in state_dirs.refused("status")
    Path("go1").touch()
    spool = service.state / "spools/here"
    procs.until(lambda: any(b"result1\n" in p.read_bytes() for p in spool.iterdir() if p.is_file()))
    if agent_too:
        state_dirs.kill(agent)
    service.up("")
    if agent_too:
        assert service.until(2, "failed")["reason"] == "lost"
        assert "not reentrant" in service.ok("show 2")
    for number in "234":
        Path(f"go{number}").touch()
    service.ok("wait 1 3 4" if agent_too else "wait --all")
    assert service.ok("logs 1") == "result1\n"
    assert sorted(state_dirs.lines("starts")) == list("1234")


def test_a_dead_agents_jobs_are_settled_without_up(service):
    service.up()
    service.submit(state_dirs.STUBBORN, "--grace 0.1")
    pids = cli.sleepers(2)
    state_dirs.kill(service.node("here")["pid"])
    assert cli.sexton("wait 1").returncode == 1
    assert not any(map(procs.alive, pids))
    assert "sexton up" in procs.until(lambda: service.node("here")["reason"])


def test_a_reentrant_job_is_lost_only_so_often(service):
    service.up()
    service.submit("echo start >>starts; kill -9 $PPID; exec sleep 600", "--reentrant")
    job = service.until(1, "failed")
    assert (job["reason"], job["attempts"], len(state_dirs.lines("starts"))) == ("lost", 6, 6)


@pytest.mark.parametrize("controller_too", [False, True])
def test_the_client_of_a_private_pool(service, controller_too):
    client = state_dirs.python(f"""
        import sexton
        pool = sexton.Pool(1, state="state").options(grace=0.1)
        [pool.command({state_dirs.STUBBORN!r}) for _ in range(3)][0].result()
    """)
    cli.sleepers(2)
    state_dirs.kill(client.pid, *[state_dirs.controller(service.state)] * controller_too)
    client.wait()
    procs.until(lambda: not procs.below())
    with sexton.Pool(1, state="state") as pool:
        assert {job.wait(30) for job in pool.jobs()} == {"cancelled"}


@pytest.mark.skipif(not shutil.which("faketime"), reason="needs libfaketime")
@pytest.mark.parametrize("jump", ["+2h", "-2h"])
def test_a_jump_of_the_wall_clock_changes_no_timeout(service, tmp_path, jump):
    library = subprocess.check_output(["faketime", "now", "printenv", "LD_PRELOAD"], text=True)
    (clock := tmp_path / "clock").write_text("+0\n")
    faked = {
        "LD_PRELOAD": library.strip(),
        "FAKETIME_TIMESTAMP_FILE": str(clock),
        "FAKETIME_NO_CACHE": "1",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
    }
    service.ok("up -j2", env=os.environ | faked)
    service.submit(cli.wait_for_file("go"), "--timeout 1h")
    service.submit("exec sleep 600", "--timeout 2")
    service.until(1, "running")
    Path("next").write_text(f"{jump}\n")
    os.replace("next", clock)
    assert service.until(2, "failed")["reason"] == "timeout"
    Path("go").touch()
    job = service.until(1, "done")
    assert abs(job["ended"] - job["started"]) > 3600 > job["wall_time"] > 0


def test_a_stopped_client_holds_up_nobody(service):
    service.up()
    client = state_dirs.python("""
        import os, signal, sexton
        pool = sexton.connect()
        jobs = [pool.submit(bytes, 10_000) for _ in range(200)]
        jobs[-1].id
        os.kill(os.getpid(), signal.SIGSTOP)
        assert all(job.result() == bytes(10_000) for job in jobs)
    """)
    procs.until(lambda: procs.state(client.pid) == "T")
    service.ok("wait --all")
    client.send_signal(signal.SIGCONT)
    assert client.wait(30) == 0
