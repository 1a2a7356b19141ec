"""Without privileges: a process that SIGKILL cannot end, and a user who is not root."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest
from support import procs
from support.unkillable import MAY_NOT_KILL, MAY_READ, NOBODY, SLEEP, UNKILLABLE, needs_root

import sexton

# Evaluates one line after another, and answers each.
REMOTE = """
import subprocess, sys, sexton
for line in sys.stdin:
    print(repr(eval(line)), flush=True)
"""


@contextlib.contextmanager
def client(prefix):
    """Yields a function that evaluates an expression in a client that runs under the prefix."""

    def ask(expression):
        print(expression, file=process.stdin, flush=True)
        return eval(process.stdout.readline())

    argv = [*prefix, sys.executable, "-c", REMOTE]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(argv, cwd="/", text=True, **pipes) as process:
        try:
            yield ask
        except BaseException:
            process.kill()
            raise
    assert process.returncode == 0


def sleepers():
    return [pid for pid in procs.below() if procs.command(pid) == SLEEP]


def wait_for_sleepers(count):
    return procs.until(lambda: len(pids := sleepers()) == count and pids)


def submit(ask, kind, argv):
    call = f"pool.command({argv})" if kind == "command" else f"pool.submit(subprocess.call, {argv})"
    ask(f"(job := {call}).id")


def only_the_stuck_process_is_left(pid):
    """And a start that is allowed to kill it does so."""
    assert procs.below() == [pid]
    with sexton.Pool(1) as pool:
        pool.command("true").result(30)
    assert procs.below() == []


@needs_root
@pytest.mark.parametrize(
    ("containment", "kind", "keeper"),
    [
        ("subreaper", "command", "lives"),
        ("group", "function", "lives"),
        ("subreaper", "function", "killed"),
    ],
    indirect=["containment"],
)
def test_a_stuck_job_withholds_its_slot_until_the_process_dies(containment, kind, keeper):
    with client(MAY_NOT_KILL) as ask:
        ask("bool(pool := sexton.Pool(1))")
        submit(ask, kind, UNKILLABLE)
        [pid] = wait_for_sleepers(1)
        ask("(waiting := pool.command('true')).id")
        if keeper == "killed":
            os.kill(procs.parent(procs.parent(pid)), signal.SIGKILL)
        else:
            assert ask("job.kill()")
        procs.until(lambda: ask("job.state") == "stuck")
        assert ask("job.pids, waiting.state") == ((pid,), "queued")
        os.kill(pid, signal.SIGKILL)
        end = ("failed", "lost") if keeper == "killed" else ("cancelled", "kill")
        assert ask("job.wait(30), job.reason, job.pids") == (*end, ())
        assert ask("waiting.wait(30)") == "done"


@needs_root
def test_close_ends_though_a_job_is_stuck(containment):
    with client(MAY_NOT_KILL) as ask:
        ask("bool(pool := sexton.Pool(1).options(grace=0))")
        submit(ask, "function" if containment == "subreaper" else "command", UNKILLABLE)
        [pid] = wait_for_sleepers(1)
        ask("pool.close()")
        assert ask("job.state, job.pids") == ("stuck", (pid,))
        assert f"pid {pid}" in ask("str(job.exception(0))")
    if containment == "namespace":  # the kernel ends it with its keeper, whoever owns it
        procs.until(lambda: not procs.below())
        sexton.Pool(1).shutdown()
    else:
        only_the_stuck_process_is_left(pid)


def run_until_it_ends(tmp_path, *argv):
    """The job, whose script is the last argument, succeeds but leaves an unkillable process."""
    script = f"{' '.join(UNKILLABLE)} & until [ -e {tmp_path}/go ]; do sleep 0.01; done"
    with open(tmp_path / "stderr", "w") as stderr:
        process = subprocess.Popen([*MAY_NOT_KILL, sys.executable, *argv, script], stderr=stderr)
    [pid] = wait_for_sleepers(1)
    (tmp_path / "go").touch()
    returncode = process.wait(30)
    only_the_stuck_process_is_left(pid)
    return pid, returncode, (tmp_path / "stderr").read_text()


@needs_root
def test_a_with_block_ends_though_a_job_is_stuck(tmp_path):
    program = """
import sys, sexton
with sexton.Pool(1) as pool:
    jobs = [pool.options(grace=0).command(sys.argv[1]), pool.command("true")]
print(*(job.wait(0) for job in jobs), *jobs[0].pids, file=sys.stderr)
"""
    pid, returncode, stderr = run_until_it_ends(tmp_path, "-c", program)
    assert (returncode, stderr) == (0, f"stuck cancelled {pid}\n")


@needs_root
def test_run_ends_though_a_job_is_stuck(tmp_path):
    argv = ["-m", "sexton", "run", "--grace", "0", "--", "sh", "-c"]
    pid, returncode, stderr = run_until_it_ends(tmp_path, *argv)
    assert returncode == 1
    assert "1 stuck" in stderr
    assert f"pid {pid}" in stderr


@pytest.mark.parametrize("kind", ["command", "function"])
def test_a_user_who_is_not_root_gets_the_same_promises(containment, kind):
    daemon = f"(trap '' TERM; setsid {SLEEP} &)"
    with client([*NOBODY, *MAY_READ] if os.geteuid() == 0 else []) as ask:
        ask("bool(pool := sexton.Pool(1).options(grace=0.05))")
        assert ask("int(pool.command('id -u').result().stdout)") != 0
        for end in ("done", "cancelled", "failed"):
            submit(ask, kind, ["sh", "-c", f"{daemon}; sleep 601; true"])
            wait_for_sleepers(1)
            [main] = procs.until(
                lambda: [pid for pid in procs.below() if procs.command(pid) == "sleep 601"]
            )
            if end == "done":
                os.kill(main, signal.SIGKILL)
            elif end == "cancelled":
                ask("job.cancel()")
            else:
                keeper = procs.parent(procs.parent(main))
                os.kill(keeper if kind == "command" else procs.parent(keeper), signal.SIGKILL)
            assert ask("job.wait(30)") == end
            assert procs.running("sleep 60") == []
