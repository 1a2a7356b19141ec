"""What a job leaves in SEXTON_RESULT reaches its outcome, and no other's."""

import contextlib
import os
import shutil
import signal
import subprocess
import threading
from pathlib import Path

from support import cli, procs
from support.holdings import LISTEN, join

import sexton
from sexton.client.serialize.context import ContextCache
from sexton.journal.reader import JournalReader
from sexton.model.jobs import MAX_RESULTS_BYTES

NOT_A_FILE = (b"", "it is not a regular file")


def results_of(state, jobs):
    """The bytes and the error of each job, once the state directory has no controller."""
    with contextlib.closing(JournalReader(f"{state}/journal.db")) as journal:
        finals = journal.finals([job.id for job in jobs])
    return [(finals[job.id].outcome.results, finals[job.id].outcome.results_error) for job in jobs]


def result_files(temporary):
    return list(Path(temporary).glob("sexton-*/result-*"))


def shell(script):
    return subprocess.run(script, shell=True, check=True, capture_output=True).stdout


def write(text, then=None, *arguments):
    Path(os.environ["SEXTON_RESULT"]).write_text(text)
    return then and then(*arguments)


def test_results_come_however_the_attempt_ends(containment, here, temporary):
    say = "printf said >$SEXTON_RESULT"
    by_a_leftover = (
        "(trap 'printf id >>$SEXTON_RESULT; exit' TERM; printf sa >$SEXTON_RESULT; "
        "while :; do :; done) & until [ -s $SEXTON_RESULT ]; do :; done"
    )
    with sexton.Pool(2, state="state") as pool:
        ended = [
            (pool.command(say), None),
            (pool.command(f"{say}; exit 3"), "exit"),
            (pool.command(by_a_leftover), None),
            (pool.submit(write, "said"), None),
            (pool.submit(shell, say), None),
            (pool.submit(write, "said", int, "x"), "exception"),
            (pool.submit(write, "said", signal.raise_signal, signal.SIGKILL), "signal"),
        ]
        for job, _ in ended:
            job.wait(30)
        script = f"{say}; exec sleep 600"
        stopped = [pool.command(script), pool.submit(shell, script)]
        cli.sleepers(2)
        stopped[0].kill()
        stopped[1].cancel()
        ended += zip(stopped, ("kill", "cancel"), strict=True)
        assert [job.wait(30) and job.reason for job, _ in ended] == [reason for _, reason in ended]
        assert result_files(temporary) == []
    assert results_of("state", [job for job, _ in ended]) == [(b"said", "")] * len(ended)


def test_what_a_job_may_leave_there(here, temporary):
    scripts = {
        "true": (b"", ""),
        '[ ! -e $SEXTON_RESULT ] && [ -z "$(ls -A $SEXTON_SCRATCH)" ]': (b"", ""),
        r"printf 'a\0' >>$SEXTON_RESULT; printf '\377' >>$SEXTON_RESULT": (b"a\0\xff", ""),
        "cd $SEXTON_SCRATCH; echo moved >new; mv new $SEXTON_RESULT": (b"moved\n", ""),
        "echo kept >$SEXTON_RESULT; rm -r $SEXTON_SCRATCH": (b"kept\n", ""),
        "head -c 1000000 /dev/zero >$SEXTON_RESULT": (bytes(MAX_RESULTS_BYTES + 1), ""),
        "mkfifo $SEXTON_RESULT": NOT_A_FILE,
        "mkdir -p $SEXTON_RESULT/a/b; chmod 0 $SEXTON_RESULT/a": NOT_A_FILE,
        "ln -s nowhere $SEXTON_RESULT": NOT_A_FILE,
    }
    with sexton.Pool(1, state="state") as pool:
        jobs = [*map(pool.command, scripts), *(pool.submit(shell, each) for each in scripts)]
        # These are short enough to share a lane.
        jobs += [pool.submit(write, str(n)) if n % 2 else pool.submit(int) for n in range(200)]
        again = "echo $SEXTON_ATTEMPT >>$SEXTON_RESULT; [ $SEXTON_ATTEMPT = 2 ]"
        jobs.append(pool.options(retries=1).command(again))
        assert {job.wait(30) for job in jobs} == {"done"}
        jobs.append(late := pool.options(timeout=1).submit(write, "late", signal.pause))
        assert (late.wait(30), late.reason) == ("failed", "timeout")
        procs.until(lambda: not result_files(temporary))
    in_lane = [(b"%d" % n if n % 2 else b"", "") for n in range(200)]
    wanted = [*scripts.values(), *scripts.values(), *in_lane, (b"2\n", ""), (b"late", "")]
    assert results_of("state", jobs) == wanted


def test_no_job_writes_into_the_file_of_another(here, temporary):
    def leave_a_thread():
        path = Path(os.environ["SEXTON_RESULT"])
        threading.Thread(target=lambda: path.write_text(Path("gate").read_text())).start()

    def let_it_write():
        Path("gate").write_text("late")
        for thread in threading.enumerate()[1:]:
            thread.join()

    def nest():
        with sexton.Pool(1) as inner:
            inner.submit(write, "inner").result()
        sexton.current_pool().submit(write, "child").result()
        shell(f"{' '.join(cli.COMMAND)} run --shell -- 'echo {{}} >$SEXTON_RESULT' ::: inner")

    os.mkfifo("gate")
    with sexton.Pool(1, state="state") as pool:
        jobs = [pool.submit(each) for each in (leave_a_thread, let_it_write, nest)]
        assert [job.result(60) for job in jobs] == [None] * 3
        pool.restart_workers()
        procs.until(lambda: not result_files(temporary))
    assert results_of("state", jobs) == [(b"", "")] * 3


def test_jobs_that_submit_share_a_context(monkeypatch):
    ids = set()
    for value in "12":
        for name in ("JOB", "ATTEMPT", "SCRATCH", "RESULT"):
            monkeypatch.setenv(f"SEXTON_{name}", value)
        ids.add(ContextCache().now().id)
    assert len(ids) == 1


def test_on_other_nodes_with_hooks_and_a_cleaner(service, temporary, monkeypatch):
    monkeypatch.setenv("SEXTON_RESULT", "outer")  # as if the service were started by a job
    hook = "'echo ${SEXTON_RESULT-none} >>hooks'"
    service.up(f"-j1 --name here {LISTEN} --prolog {hook} --housekeeping {hook}")
    with sexton.connect() as pool:
        join(service, pool, ["far"])
        far, jobs = pool.options(node="far"), []
        for _ in range(2):
            jobs += [far.command("printf far >$SEXTON_RESULT"), far.submit(write, "far")]
            assert {job.wait(30) for job in jobs} == {"done"}
            if len(jobs) == 2:
                scratch = far.submit(os.getenv, "SEXTON_SCRATCH").result(30)
                shutil.rmtree(os.path.dirname(scratch), ignore_errors=True)
        pool.options(nodes=2).command("echo $SEXTON_RESULT >>paths").result(30)
    service.ok("down")
    assert results_of(service.state, jobs) == [(b"far", "")] * 4
    assert len(set(Path("paths").read_text().split()) - {"outer"}) == 2
    assert set(Path("hooks").read_text().split()) == {"none"}


def test_an_inline_pool_discards_the_file():
    with sexton.Pool(inline=True) as pool:
        path = pool.submit(write, "said", os.getenv, "SEXTON_RESULT").result()
        pool.command("[ ! -e $SEXTON_RESULT ] && echo said >$SEXTON_RESULT").result()
    assert not os.path.exists(path) and "SEXTON_RESULT" not in os.environ
