"""Ended means gone, freed means free, and a job that has not begun is as good as queued."""

import ctypes
import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cloudpickle
import pytest
from support import procs

import sexton
from sexton.contain import portable

# Or each new worker would import this module, and pytest with it.
cloudpickle.register_pickle_by_value(sys.modules[__name__])

SLEEP = "sleep 600"
FOREVER = 600
DAEMONS = {
    "setsid": f"setsid {SLEEP} &",
    "double fork": f"(({SLEEP} &) &)",
    "no environment": f"(env -i {SLEEP} &)",
    "deaf": f"(trap '' TERM HUP; setsid {SLEEP} &)",
    "all of these": f"(trap '' TERM HUP; setsid env -i {SLEEP} &)",
}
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
    # `subprocess.call` would kill the shell as soon as it is cancelled.
    return pool.submit(lambda: subprocess.Popen(["/bin/sh", "-c", script]).wait())


def once_exists(path):
    return f"until [ -e {path} ]; do sleep 0.01; done"


def pid_in(path):
    return int(procs.until(lambda: path.exists() and path.read_text()))


def meet(directory, count):
    """Returns only if so many run at once."""
    Path(directory, str(os.getpid())).touch()
    procs.until(lambda: len(os.listdir(directory)) >= count)


@both_kinds
@pytest.mark.parametrize("how", ["cancel", "kill", "timeout"])
def test_a_script_that_starts_a_script_ends_whole(containment, pool, kind, how):
    options = {"timeout": 0.6} if how == "timeout" else {}
    job = start(pool.options(grace=FOREVER, **options), kind, f"sh -c '{SLEEP}; :'; :")
    [sleep] = wait_for_sleepers(1)
    tree = [sleep, inner := procs.parent(sleep), procs.parent(inner)]
    if how == "timeout":
        assert isinstance(job.exception(30), sexton.JobTimeout)
    else:
        assert getattr(job, how)()
        assert job.wait(30) == "cancelled"
    assert alive(tree) == []
    assert job.reason == how


@both_kinds
@pytest.mark.parametrize("end", ["done", "cancelled"])
def test_daemons_end_with_their_job(containment, pool, tmp_path, kind, end):
    daemons = dict(DAEMONS)
    if containment == "group":
        del daemons["all of these"]  # the documented limit: it sheds group, parent and mark
    script = "\n".join([*daemons.values(), once_exists(tmp_path / "go")])
    job = start(pool.options(grace=0.05), kind, script)
    pids = wait_for_sleepers(len(daemons))
    if end == "done":
        (tmp_path / "go").touch()
    else:
        job.cancel()
    assert job.wait(30) == end
    assert alive(pids) == []
    if end == "done":
        assert job.leftovers == len(daemons)


@both_kinds
def test_a_daemon_that_is_still_detaching_ends_with_its_job(containment, pool, kind):
    for _ in range(10):
        job = start(pool.options(grace=0), kind, f"{'setsid -f ' * 4}{SLEEP}")
        assert job.wait(30) == "done"
        assert procs.running(SLEEP) == []
        assert job.leftovers


def test_a_call_with_leftovers_keeps_its_result_and_loses_its_worker(containment, pool):
    def leave_a_child():
        return os.getpid(), subprocess.Popen(SLEEP.split(), start_new_session=True).pid

    tidy = pool.submit(subprocess.call, ["true"])
    assert (tidy.result(), tidy.leftovers) == (0, 0)
    job = pool.submit(leave_a_child)
    assert alive(job.result()) == []
    assert job.leftovers == 1


def test_a_background_sleep_that_holds_stdout_is_not_waited_for(containment, pool):
    job = pool.options(grace=FOREVER).command(f"{SLEEP} & echo $!")
    assert not procs.alive(int(job.result(30).stdout))
    assert job.leftovers == 1


def test_a_sweep_spares_the_job_next_door(containment, pool):
    neighbour = pool.command(f"(setsid {SLEEP} &); {SLEEP}")
    theirs = wait_for_sleepers(2)
    assert pool.command(f"(setsid {SLEEP} &)").wait(30) == "done"
    assert sleepers() == theirs
    assert neighbour.state == "running"


@both_kinds
@pytest.mark.parametrize("how", ["cancel", "kill"])
def test_a_tree_that_keeps_forking_ends(containment, pool, kind, how):
    forker = f"(for i in $(seq 100); do (setsid {SLEEP} &); done; {SLEEP}) &"
    job = start(pool.options(grace=0.02), kind, f"trap '' TERM; {forker} {forker} {forker} wait")
    procs.until(sleepers)
    getattr(job, how)()
    assert job.wait(30) == "cancelled"
    assert procs.running(SLEEP) == []


@both_kinds
def test_a_stopped_tree_is_woken_to_end(containment, pool, kind):
    job = start(pool.options(grace=FOREVER), kind, f"setsid {SLEEP} & {SLEEP} & wait")
    pids = wait_for_sleepers(2)
    pids.append(procs.parent(pids[0]))
    if kind == "function":
        pids.append(procs.parent(pids[-1]))
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    procs.until(lambda: all(procs.state(pid) == "T" for pid in pids))
    job.cancel()
    assert job.wait(30) == "cancelled"
    assert alive(pids) == []


def keeper_of(kind):
    """As a word of the job's script."""
    return "$PPID" if kind == "command" else "$(cut -d' ' -f4 /proc/$PPID/stat)"


@both_kinds
def test_a_job_that_stops_its_keeper_can_be_cancelled(containment, pool, kind):
    job = start(pool.options(grace=FOREVER), kind, f"kill -STOP {keeper_of(kind)}; {SLEEP}")
    pids = wait_for_sleepers(1)
    job.cancel()
    assert job.wait(30) == "cancelled"
    assert alive(pids) == []


@both_kinds
def test_a_job_that_stops_its_keeper_still_ends_by_itself(pool, kind):
    job = start(pool, kind, f"kill -STOP {keeper_of(kind)}; {SLEEP} &")
    assert job.wait(10) == "done"
    assert procs.running(SLEEP) == []


@both_kinds
@pytest.mark.parametrize("containment", ["subreaper", "group"], indirect=True)
def test_a_job_that_kills_its_keeper_is_lost_and_swept(containment, pool, kind):
    job = start(pool, kind, f"{DAEMONS['deaf']}; kill -KILL {keeper_of(kind)}; {SLEEP}")
    assert isinstance(job.exception(30), sexton.JobLost)
    assert procs.running(SLEEP) == []


def test_a_call_that_blocks_every_signal_and_spins_in_c_times_out(containment, pool, tmp_path):
    def spin():
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        (tmp_path / "pid").write_text(str(os.getpid()))
        libc, lock = ctypes.PyDLL(None), ctypes.byref(ctypes.c_int())
        libc.pthread_spin_init(lock, 0)
        libc.pthread_spin_lock(lock)
        libc.pthread_spin_lock(lock)

    job = pool.options(timeout=0.5, grace=0.05).submit(spin)
    pid = pid_in(tmp_path / "pid")
    assert isinstance(job.exception(30), sexton.JobTimeout)
    assert not procs.alive(pid)


def test_a_command_that_traps_sigterm_gets_to_save(containment, pool, tmp_path):
    save = f"sleep 0.1 && echo saved > {tmp_path}/state; exit"
    job = pool.options(grace=FOREVER).command(f"trap '{save}' TERM; {SLEEP} & wait")
    wait_for_sleepers(1)
    job.cancel()
    assert job.wait(30) == "cancelled"
    assert (tmp_path / "state").read_text() == "saved\n"


def test_a_function_with_a_sigterm_handler_gets_to_save(containment, pool, tmp_path):
    def train():
        asked = []
        signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
        (tmp_path / "pid").write_text(str(os.getpid()))
        procs.until(lambda: asked)
        subprocess.run(f"sleep 0.1 && echo saved > {tmp_path}/state", shell=True)

    job = pool.options(grace=FOREVER).submit(train)
    pid = pid_in(tmp_path / "pid")
    job.cancel()
    assert job.wait(30) == "cancelled"
    assert not procs.alive(pid)
    assert (tmp_path / "state").read_text() == "saved\n"


def test_cancelled_runs_finally_and_passes_except_exception(containment, pool, tmp_path):
    def work():
        try:
            (tmp_path / "pid").write_text(str(os.getpid()))
            procs.until(lambda: False)
        except Exception:
            pass
        finally:
            (tmp_path / "saw").write_text(str(isinstance(sys.exception(), sexton.Cancelled)))

    job = pool.options(grace=FOREVER).submit(work)
    pid = pid_in(tmp_path / "pid")
    job.cancel()
    assert job.wait(30) == "cancelled"
    assert not procs.alive(pid)
    assert (tmp_path / "saw").read_text() == "True"


@both_kinds
def test_kill_cuts_a_cancel_short(containment, pool, tmp_path, kind):
    script = f"{DAEMONS['deaf']}; trap 'touch {tmp_path}/asked' TERM; {SLEEP} & wait; {SLEEP}"
    job = start(pool.options(grace=FOREVER), kind, script)
    wait_for_sleepers(2)
    job.cancel()
    procs.until(lambda: (tmp_path / "asked").exists() and job.state == "stopping")
    assert sleepers()
    assert job.kill()
    assert (job.wait(30), job.reason) == ("cancelled", "cancel")  # the first cause wins
    assert procs.running(SLEEP) == []


def test_the_processes_of_the_initializer_live_as_long_as_the_worker(containment):
    def start_helpers():
        os.system(f"setsid {SLEEP} & ({SLEEP} &)")

    with sexton.Pool(1, initializer=start_helpers) as pool:
        worker = pool.submit(os.getpid).result()
        helpers = wait_for_sleepers(2)
        job = pool.submit(os.getpid)
        assert (job.result(), job.leftovers) == (worker, 0)
        assert alive(helpers) == helpers
        assert pool.submit(os._exit, 1).wait(30) == "failed"
        assert alive(helpers) == []
        pool.submit(os.getpid).result()
        helpers = wait_for_sleepers(2)
    assert alive(helpers) == []


def test_a_thousand_cancels_leave_every_slot_usable(containment, tmp_path):
    def submit_and_cancel(number):
        chance = random.Random(number)
        job = start(pool, chance.choice(["command", "function"]), SLEEP)
        time.sleep(chance.uniform(0, 0.02))
        assert job.cancel()
        return job

    with sexton.Pool(4).options(grace=0.05) as pool, ThreadPoolExecutor(8) as threads:
        jobs = list(threads.map(submit_and_cancel, range(1000)))
        assert {job.wait(30) for job in jobs} == {"cancelled"}
        assert procs.running(SLEEP) == []
        list(pool.map(meet, [tmp_path] * 4, [4] * 4))


def hold(directory, name):
    """Notes each of its runs, and returns when a file of its name appears."""
    with open(directory / f"{name}.runs", "a") as runs:
        runs.write(f"{os.getpid()}\n")
    procs.until((directory / name).exists)
    return os.getpid()


def note(directory, number):
    with open(directory / "notes", "a") as notes:
        notes.write(f"{number} {os.environ['SEXTON_ATTEMPT']}\n")
    return os.getpid()


def notes(directory):
    return sorted(
        tuple(map(int, line.split())) for line in (directory / "notes").read_text().splitlines()
    )


def warm(pool):
    """After so many short calls, the pool queues jobs ahead in its workers."""
    list(pool.map(abs, range(500)))


def test_a_job_queued_behind_a_long_one_is_cancelled_alone(tmp_path):
    with sexton.Pool(1) as pool:
        warm(pool)
        long = pool.submit(hold, tmp_path, "long")
        behind = [pool.submit(note, tmp_path, number) for number in range(3)]
        worker = pid_in(tmp_path / "long.runs")
        assert [job.state for job in behind] == ["queued"] * 3
        behind[0].cancel()
        behind[2].kill()
        assert (behind[0].wait(30), behind[2].wait(30)) == ("cancelled", "cancelled")
        (tmp_path / "long").touch()
        assert long.result() == behind[1].result() == worker
    assert notes(tmp_path) == [(1, 1)]


def test_jobs_queued_behind_a_long_one_move_to_an_idle_slot(pool, tmp_path):
    warm(pool)
    long = pool.submit(hold, tmp_path, "long")
    behind = [pool.submit(note, tmp_path, number) for number in range(50)]
    assert {job.wait(20) for job in behind} == {"done"}
    assert not long.done()
    assert notes(tmp_path) == [(number, 1) for number in range(50)]


@pytest.mark.parametrize("victim", [os.getpid, os.getppid], ids=["worker", "keeper"])
def test_jobs_queued_in_a_worker_that_dies_run_once_on_their_first_attempt(tmp_path, victim):
    def die():
        time.sleep(0.005)  # so that the others are queued here, and not yet handed back
        os.kill(victim(), signal.SIGKILL)
        time.sleep(FOREVER)

    with sexton.Pool(1) as pool:
        warm(pool)
        first = pool.submit(die)
        behind = [pool.submit(note, tmp_path, number) for number in range(20)]
        assert first.wait(30) == "failed"
        assert {job.wait(30) for job in behind} == {"done"}
    assert notes(tmp_path) == [(number, 1) for number in range(20)]


def test_the_portable_process_table_agrees_with_proc():
    with subprocess.Popen(SLEEP.split(), env={"A": "b=c"}, process_group=0) as child:
        try:
            wait_for_sleepers(1)
            entry = portable.read(child.pid)
            assert entry.process.pid == entry.group == child.pid
            assert (entry.parent, entry.dead) == (procs.parent(child.pid), False)
            assert entry.process.start >= portable.read(os.getpid()).process.start
            assert entry in portable.everyone()
            assert child.pid in portable.children(os.getpid())
            assert portable.children(child.pid) == []
            assert portable.environment(child.pid) == [b"A=b=c"]
        finally:
            child.kill()
        procs.until(lambda: procs.state(child.pid) == "Z")
        assert portable.read(child.pid) == entry._replace(dead=True)
    assert portable.read(child.pid) is None
    assert portable.environment(child.pid) is None
