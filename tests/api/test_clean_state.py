"""A job starts clean, whatever the client or the job before it did to its own process."""

import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest

import sexton

IMPORTS = "import os, resource, signal, subprocess, sys, threading, time, sexton\n"
LOOK = """dict(
    cwd=os.getcwd(),
    env={k: v for k, v in os.environ.items() if not (k[:6] == "SEXTON" or "tmpdir_base" in k)},
    zone=time.strftime("%Z", time.localtime(0)),
    handlers=[getattr(h, "__name__", h) for h in map(signal.getsignal, signal.valid_signals())],
    mask=signal.pthread_sigmask(signal.SIG_BLOCK, []),
    timers=[signal.getitimer(which) for which in range(3)],
    umask=os.umask(0o22),
    limits=[resource.getrlimit(which) for which in range(16)],
    nice=os.nice(0),
    affinity=os.sched_getaffinity(0),
    streams=[(each.fileno(), each.closed) for each in (sys.stdin, sys.stdout, sys.stderr)],
    files=[os.readlink(f"/proc/self/fd/{fd}") for fd in range(3)],
    sys=(sys.path, sys.argv, sys.getrecursionlimit()),
)"""
MISCHIEF = [
    "os.chdir('/')",
    "os.environ['NEW'] = '1'; del os.environ['PATH']",
    "os.environ.clear()",
    "os.environ['TZ'] = 'XYZ-5'; time.tzset()",
    "signal.signal(signal.SIGTERM, signal.SIG_IGN); signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
    "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())",
    "signal.alarm(1000)",
    "signal.signal(signal.SIGPROF, print); signal.setitimer(signal.ITIMER_PROF, 1000)",
    "signal.signal(signal.SIGVTALRM, print); signal.setitimer(signal.ITIMER_VIRTUAL, 1000)",
    "os.umask(0o777)",
    "resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))",
    "resource.setrlimit(resource.RLIMIT_FSIZE, (0, -1))",
    "resource.setrlimit(resource.RLIMIT_STACK, (1 << 20, 1 << 20))",
    "os.nice(3)",
    "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])",
    "sys.stdout = sys.stderr = None",
    "sys.stdout.close()",
    "os.close(0); os.close(1); os.close(2)",
    "os.dup2(os.open('/dev/zero', os.O_RDWR), 1)",
    "sys.path.clear(); sys.setrecursionlimit(100)",
    "sys.argv.append('--flag')",
    "os.fork() and os.wait()",
]


def run(source, **keywords):
    command = [sys.executable, "-c", IMPORTS + textwrap.dedent(source)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, **keywords)
    assert (done.stderr, done.returncode) == ("", 0)
    return done.stdout


def look(pool):
    return pool.submit(lambda names: exec(IMPORTS, names) or eval(LOOK, names), {})


def test_what_a_function_does_to_its_process_ends_with_it(single):
    clean, changed = look(single).result(), []
    for source in MISCHIEF:
        job, after = single.submit(exec, IMPORTS + source, {}), look(single)
        assert job.exception() is None, source
        if after.result() != clean:
            changed.append(source)
            single.submit(os._exit, 0).wait()
    assert changed == []


def test_closing_every_descriptor_harms_no_other_job(single):
    job, after = single.submit(os.closerange, 0, 1024), single.submit(abs, -1)
    assert after.result() == 1
    assert job.exception() is None or isinstance(job.exception(), sexton.JobCrashed)


def test_exits_and_interrupts_are_the_jobs_own(single):
    assert single.submit(sys.exit, 3).exception().code == 3
    error = single.submit(signal.raise_signal, signal.SIGINT).exception()
    assert type(error) is KeyboardInterrupt
    assert single.submit(abs, -1).result() == 1


def test_what_the_initializer_sets_up_stays():
    def start():
        os.chdir("/usr")
        os.environ["READY"] = "yes"

    with sexton.Pool(1, initializer=start) as pool:
        pool.submit(lambda: (os.chdir("/"), os.environ.clear())).result()
        assert pool.submit(lambda: (os.getcwd(), os.getenv("READY"))).result() == ("/usr", "yes")


@pytest.mark.parametrize(
    "inner", ["sexton.Pool(1)", "multiprocessing.get_context('fork').Pool(1)", "Executor(1)"]
)
def test_a_function_may_have_a_pool_of_its_own(inner):
    run(f"""
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor as Executor
        def square(n): return n * n
        def nest():
            with {inner} as inner:
                return list(inner.map(square, range(3)))
        with sexton.Pool(1) as pool:
            assert [pool.submit(nest).result() for _ in range(2)] == [[0, 1, 4]] * 2
    """)


def test_workers_follow_the_clients_directory_environment_and_path(single, tmp_path, monkeypatch):
    single.submit(int).result()
    (tmp_path / "late_module.py").write_text("VALUE = 5")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LATE", "yes")
    job = single.submit(lambda: (__import__("late_module").VALUE, os.getcwd(), os.getenv("LATE")))
    assert job.result() == (5, str(tmp_path), "yes")


def test_output_is_out_before_the_result():
    output = run("""
        with sexton.Pool(1) as pool:
            pool.submit(print, "job", end=" ").result()
            print("client", flush=True)
    """)
    assert output == "job client\n"


def test_threads_and_locks_of_the_client_are_not_inherited():
    run("""
        import logging
        held = threading.Event()
        def hold():
            logging._lock.acquire()
            held.set()
            threading.Event().wait()
        def work():
            return logging._lock.acquire(blocking=False), len(os.listdir("/proc/self/task"))
        sexton.Pool
        threading.Thread(target=hold, daemon=True).start()
        held.wait()
        with sexton.Pool(1) as pool:
            assert pool.submit(work).result() == (True, 1)
        os._exit(0)
    """)


def test_blocked_and_ignored_signals_are_not_inherited():
    run("""
        chosen = [signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1]
        for number in chosen:
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, chosen)
        with sexton.Pool(1) as pool:
            status = ["cat", "/proc/self/status"]
            for job in (pool.command(status), pool.submit(subprocess.run, status, stdout=-1)):
                for line in job.result().stdout.splitlines():
                    if line.startswith((b"SigBlk", b"SigIgn")):
                        assert int(line.split()[1], 16) & 0x7FFFFFFF == 0, line
            assert pool.command("exit 3").exception().returncode == 3
    """)


@pytest.mark.parametrize("closed", ["<&-", "<&- >&- 2>&-"])
def test_a_client_without_standard_streams(closed):
    script = IMPORTS + textwrap.dedent("""
        with sexton.Pool(1) as pool:
            assert pool.submit(lambda: print("x") or sys.stdin.read()).result() == ""
            assert pool.command("cat; echo x").result().stdout == b"x\\n"
    """)
    assert subprocess.call(["sh", "-c", f'"$@" {closed}', "sh", sys.executable, "-c", script]) == 0


def test_no_descriptor_is_inherited():
    run("""
        reader, writer = os.pipe()
        os.set_inheritable(writer, True)
        with sexton.Pool(1) as pool:
            listing = ["ls", "/proc/self/fd"]
            unclosed = pool.submit(subprocess.run, listing, stdout=-1, close_fds=False)
            for job in (pool.command(listing), unclosed):
                assert job.result().stdout.split() == [b"0", b"1", b"2", b"3"]
            os.close(writer)
            os.set_blocking(reader, False)
            assert os.read(reader, 1) == b""
    """)


def test_a_fork_of_the_client_neither_uses_nor_ends_its_pool():
    run("""
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        with sexton.Pool(1) as pool:
            job = pool.command(["sleep", "984"])
            large = pool.submit(len, bytes(1 << 20))
            if os.fork() == 0:
                try:
                    pool.submit(int)
                except RuntimeError:
                    with sexton.Pool(1) as own:
                        sys.exit(own.submit(abs, -7).result())
                os._exit(1)
            assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
            assert job.kill() and large.result() == 1 << 20
    """)


def test_jobs_get_no_input_and_no_terminal():
    ours, theirs = os.openpty()
    source = """
        import fcntl, termios
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        open("/dev/tty").close()
        with sexton.Pool(1) as pool:
            assert pool.submit(os.readlink, "/proc/self/fd/0").result() == "/dev/null"
            assert pool.command("readlink /proc/self/fd/0").result().stdout == b"/dev/null\\n"
            assert isinstance(pool.submit(os.open, "/dev/tty", os.O_RDONLY).exception(), OSError)
            assert pool.command(": < /dev/tty").wait() == "failed"
    """
    try:
        run(source, stdin=theirs, start_new_session=True)
    finally:
        os.close(ours)
        os.close(theirs)


def terminate_children_as_they_start(count):
    statuses = set()
    for _ in range(count):
        if not (pid := os.fork()):
            time.sleep(2)
            os._exit(0)
        os.kill(pid, signal.SIGTERM)
        statuses.add(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    return statuses


def test_a_sigterm_right_after_a_fork_ends_the_child(pool):
    assert pool.submit(terminate_children_as_they_start, 20).result() == {-signal.SIGTERM}
