"""Any one process may be killed, or all at once. Nothing of ours stays, and no stranger is hurt."""

import contextlib
import ctypes
import os
import random
import resource
import signal
import subprocess
import sys
import time
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import cloudpickle
import pytest
from support import procs

import sexton

# Or each new worker would import this module, and pytest with it.
cloudpickle.register_pickle_by_value(sys.modules[__name__])

SLEEP = "sleep 600"
TREE = f"(trap '' TERM HUP; setsid {SLEEP} &); {SLEEP}; :"
CLIENT = f"""
import contextlib, os, subprocess, sys, sexton
pool = sexton.Pool(2).options(grace=0.05)
jobs = [pool.command({TREE!r}), pool.submit(subprocess.call, {TREE!r}, shell=True)]
child = -1
if "fork" in sys.argv:
    # It holds all our descriptors, as after a fork in native code. The hooks of os.fork would close
    # the socket, and without them Python cannot safely go on in the child.
    held = []
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            held.append(os.dup(int(fd)))
    child = subprocess.Popen(["cat"], pass_fds=held).pid
print(child, flush=True)
sys.stdin.read()
pool.close()
"""
both_kinds = pytest.mark.parametrize("kind", ["command", "function"])


def sleepers():
    return [pid for pid in procs.below() if procs.command(pid) == SLEEP]


def wait_for_sleepers(count):
    return procs.until(lambda: len(pids := sleepers()) == count and pids)


def alive(pids):
    return [pid for pid in pids if procs.alive(pid)]


def start(pool, kind, script):
    if kind == "command":
        return pool.command(script)
    return pool.submit(subprocess.call, script, shell=True)


def lineage(pid):
    """From the test's own child down: the stack, a fork server, a keeper, a main process..."""
    return [] if pid == os.getpid() else [*lineage(procs.parent(pid)), pid]


def pid_in(path):
    return procs.outer_pid(int(procs.until(lambda: path.exists() and path.read_text())))


def meet(directory, count):
    """Returns only if so many run at once."""
    directory.mkdir(exist_ok=True)
    (directory / str(os.getpid())).touch()
    procs.until(lambda: len(os.listdir(directory)) >= count)
    return os.getpid()


def fill_both_slots(pool, directory):
    return list(map(procs.outer_pid, pool.map(meet, [directory] * 2, [2] * 2, timeout=30)))


def crash(function, *arguments):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    function(*arguments)


@contextlib.contextmanager
def client(*arguments):
    """A program whose pool runs two trees. Yields it, and the pid of its forked child."""
    argv = [sys.executable, "-c", CLIENT, *arguments]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        child = int(process.stdout.readline())
        wait_for_sleepers(4)
        yield process, child


@contextlib.contextmanager
def stranger(argv, **keywords):
    with subprocess.Popen(argv, start_new_session=True, **keywords) as process:
        try:
            yield process
        finally:
            process.kill()


def kill_all_at_once(process):
    ours = [process.pid, *procs.running("import sexton", process.pid)]
    for pid in ours:
        os.kill(pid, signal.SIGSTOP)
    procs.until(lambda: all(procs.state(pid) == "T" for pid in ours))
    # Children first: the kernel wakes a stopped group when it is orphaned.
    for pid in reversed(ours):
        os.kill(pid, signal.SIGKILL)
    procs.until(lambda: not alive(ours))
    process.wait()


@pytest.mark.parametrize(
    ("call", "cause", "reason"),
    [
        ((lambda: ctypes.string_at(0),), "SIGSEGV", "signal"),
        ((os.abort,), "SIGABRT", "signal"),
        ((os._exit, 0), "0", "exit"),
        ((signal.raise_signal, signal.SIGKILL), "SIGKILL", "signal"),
    ],
    ids=["segfault", "abort", "exit", "sigkill"],
)
def test_a_crash_fails_that_job_alone(containment, pool, tmp_path, call, cause, reason):
    neighbour = pool.submit(meet, tmp_path, 2)
    job = pool.submit(crash, *call)
    with pytest.raises(sexton.JobCrashed, match=rf"\b{cause}\b"):
        job.result(30)
    assert job.reason == reason
    assert pool.submit(meet, tmp_path, 2).result(30) != neighbour.result(30)


@both_kinds
def test_a_killed_main_process_is_swept_after_and_not_run_again(containment, pool, tmp_path, kind):
    job = start(pool.options(grace=0.05), kind, f"echo $$ >> {tmp_path}/runs; {TREE}")
    pids = wait_for_sleepers(2)
    shell = pid_in(tmp_path / "runs")
    os.kill(lineage(shell)[3], signal.SIGKILL)
    with pytest.raises(sexton.JobCrashed, match="SIGKILL"):
        job.result(30)
    assert alive([shell, *pids]) == []
    assert len((tmp_path / "runs").read_text().split()) == 1


def test_killing_idle_workers_fails_no_job(containment, pool, tmp_path):
    workers = fill_both_slots(pool, tmp_path / "before")
    for pid in workers:
        os.kill(pid, signal.SIGKILL)
    assert not set(fill_both_slots(pool, tmp_path / "after")) & set(workers)


def test_workers_killed_amid_large_values_wedge_nothing(pool, tmp_path):
    def echo(value):
        (tmp_path / f"worker-{os.getpid()}").touch()
        return value

    chance = random.Random(0)
    value = chance.randbytes(4 << 20)
    states = []
    while states.count("failed") < 5:
        jobs = [pool.submit(echo, value) for _ in range(6)]
        jobs[0].wait(30)
        time.sleep(chance.uniform(0, 0.005))
        for path in tmp_path.glob("worker-*"):
            path.unlink()
            if (pid := int(path.name.partition("-")[2])) in procs.below():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        for job in jobs:
            states.append(job.wait(30))
            assert isinstance(job.exception(), sexton.JobCrashed) or job.result() == value
    assert pool.submit(echo, value).result(30) == value
    fill_both_slots(pool, tmp_path / "after")


@pytest.mark.parametrize("how", ["SIGTERM", "SIGKILL", "SIGSTOP", "cancel", "close"])
def test_a_worker_stopped_while_it_starts_leaves_no_trace(tmp_path, monkeypatch, capfd, how):
    def initializer():
        if not (tmp_path / "pid").exists():
            (tmp_path / "pid").write_text(str(os.getpid()))
            procs.until((tmp_path / "go").exists)

    monkeypatch.chdir(tmp_path)
    with contextlib.closing(sexton.Pool(1, initializer=initializer)) as pool:
        job = pool.submit(abs, -1)
        worker = pid_in(tmp_path / "pid")
        if how.startswith("SIG"):
            os.kill(worker, getattr(signal, how))
        if how in ("SIGTERM", "SIGKILL"):
            assert job.result(30) == 1  # it had not begun
        else:
            (pool.close if how == "close" else job.cancel)()
            assert job.wait(30) == "cancelled"
        (tmp_path / "go").touch()
        if how != "close":
            assert pool.submit(abs, -2).result(10) == 2
    assert not procs.alive(worker)
    assert capfd.readouterr().err == ""
    assert sorted(os.listdir(tmp_path)) == ["go", "pid"]


def test_closing_at_any_moment_of_the_start_is_quiet(capfd):
    for delay_ms in range(0, 200, 25):
        pool = sexton.Pool(2)
        jobs = [pool.submit(time.sleep, 600), pool.command(SLEEP)]
        time.sleep(delay_ms / 1000)
        pool.close()
        assert [job.state for job in jobs] == ["cancelled"] * 2
        assert procs.below() == []
    assert capfd.readouterr().err == ""


@both_kinds
def test_a_killed_keeper_loses_its_job_alone(containment, pool, tmp_path, kind):
    neighbour = start(pool, kind, SLEEP)
    theirs = wait_for_sleepers(1)
    job = start(pool, kind, f"echo $$ >> {tmp_path}/runs; {TREE}")
    wait_for_sleepers(3)
    shell = pid_in(tmp_path / "runs")
    keeper, main = lineage(shell)[2:4]
    os.kill(keeper, signal.SIGKILL)
    assert isinstance(job.exception(30), sexton.JobLost)
    assert (sleepers(), alive([main, shell])) == (theirs, [])
    assert (job.reason, neighbour.state) == ("lost", "running")
    assert len((tmp_path / "runs").read_text().split()) == 1
    assert start(pool, kind, "true").wait(30) == "done"


@both_kinds
def test_a_lost_job_with_retries_runs_again_after_the_sweep(containment, pool, tmp_path, kind):
    first = f"echo $$ > {tmp_path}/pid; {TREE}"
    job = start(pool.options(retries=1), kind, f"if [ $SEXTON_ATTEMPT = 1 ]; then {first}; fi")
    pids = wait_for_sleepers(2)
    os.kill(lineage(pid_in(tmp_path / "pid"))[2], signal.SIGKILL)
    assert job.wait(30) == "done"
    assert alive(pids) == []


@both_kinds
def test_a_killed_fork_server_harms_no_job(containment, pool, kind):
    job = start(pool, kind, SLEEP)
    [sleep] = wait_for_sleepers(1)
    server = lineage(sleep)[1]
    os.kill(server, signal.SIGKILL)
    procs.until(lambda: not procs.alive(server))
    other = start(pool, kind, f"{SLEEP}; :")
    [second] = set(wait_for_sleepers(2)) - {sleep}
    os.kill(
        lineage(second)[2], signal.SIGKILL
    )  # the first keeper now looks like one of its orphans
    assert isinstance(other.exception(30), sexton.JobLost)
    assert (sleepers(), job.state) == ([sleep], "running")
    job.cancel()
    assert job.wait(30) == "cancelled"
    assert sleepers() == []


def test_a_killed_stack_is_swept_before_its_futures_fail(containment, pool):
    finished = pool.submit(abs, -1)
    finished.wait(30)
    jobs = [start(pool, kind, TREE) for kind in ("command", "function", "command", "function")]
    wait_for_sleepers(4)
    os.kill(*procs.running("sexton.mains.early"), signal.SIGKILL)
    assert isinstance(jobs[0].exception(30), BrokenProcessPool)
    assert procs.below() == []
    assert all(isinstance(job.exception(30), BrokenProcessPool) for job in jobs)
    assert finished.result() == 1
    with pytest.raises(BrokenProcessPool, match="SIGKILL"):
        pool.submit(abs, -1)


@pytest.mark.parametrize("how", ["alone", "fork"])
def test_a_killed_client_leaves_nothing_but_its_own_child(containment, temporary, how):
    with client(how) as (process, child):
        process.kill()
        procs.until(lambda: procs.below() == ([child] if how == "fork" else []))
        assert os.listdir(temporary) == []
    procs.until(lambda: not procs.below())


def test_the_next_start_sweeps_after_all_were_killed_at_once(containment, temporary):
    with client() as (process, _):
        kill_all_at_once(process)
    remnants = procs.below()
    if containment == "namespace":
        procs.until(lambda: not procs.below())
    else:
        assert len(sleepers()) == 4
    with sexton.Pool(1) as pool:
        assert pool.submit(abs, -1).result(30) == 1
        assert alive(remnants) == []
    assert os.listdir(temporary) == []


def test_the_next_start_spares_strangers(temporary):
    with client() as (process, _):
        ours = procs.running("sexton.mains.early", process.pid)[0]
        our_name = Path(f"/proc/{ours}/cmdline").read_bytes().replace(b"\0", b" ")
        kill_all_at_once(process)
    remnants = procs.below()
    with (
        stranger(["sleep", "601"]) as heir,
        stranger([our_name, "602"], executable="sleep") as namesake,
    ):
        records = list(Path(temporary).glob("*/keeper-*"))
        assert len(records) >= 2  # the jobs', and those of workers that were started ahead
        for record in records:  # as if each recorded pid had since been given to the heir
            starts = record.read_text().split()[1::2]
            record.write_text("".join(f"{heir.pid} {start}\n" for start in starts))
        with sexton.Pool(1) as pool:
            pool.submit(abs, -1).result(30)
        assert alive(remnants) == []
        assert (heir.poll(), namesake.poll()) == (None, None)


def test_a_live_pool_is_not_swept_by_the_start_of_another(containment):
    with client() as (process, _):
        theirs = procs.below()
        with sexton.Pool(1) as pool:
            pool.submit(abs, -1).result(30)
        assert alive(theirs) == theirs
    assert process.returncode == 0
