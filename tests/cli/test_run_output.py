"""`sexton run`, without a terminal: the output of its jobs, and its summary."""

import hashlib
import os
import random
import re
import signal
from pathlib import Path

import pytest
from support import procs
from support.cli import read_line, sexton, sleepers, started, wait_for_file
from support.runs import DAEMON, complaints, output


@pytest.fixture(autouse=True)
def _work_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


# Output


def test_jobs_that_write_in_turns_are_not_interleaved():
    script = "echo {1}1; echo {1}1 >&2; touch {1}; " + wait_for_file("{2}")
    script += "; echo {1}2; echo {1}2 >&2"
    result = sexton("run -j2 --table - --shell", script, input=b"me,other\na,b\nb,a\n")
    assert result.stdout in (b"a1\na2\nb1\nb2\n", b"b1\nb2\na1\na2\n")
    assert result.stderr == result.stdout


@pytest.mark.parametrize("sizes", [[3_000_000], [0, 1, 16_384, 16_385, 3_000_000, 70_000, 5]])
def test_binary_output_is_exact(sizes):
    contents = {str(size): random.Random(size).randbytes(size) for size in sizes}
    for name, data in contents.items():
        Path(name).write_bytes(data)
    result = sexton("run -j3 -k --shell", "cat {}; cat {} >&2", ":::", *contents)
    digests = map(hashlib.sha256, (result.stdout, result.stderr, b"".join(contents.values())))
    assert len({digest.digest() for digest in digests}) == 1


def test_a_single_job_streams():
    with started("run --shell", f"echo out; echo err >&2; {wait_for_file('go')}") as run:
        assert (read_line(run.stdout), read_line(run.stderr)) == (b"out\n", b"err\n")
        Path("go").touch()
        assert run.wait(30) == 0


@pytest.mark.parametrize(
    ("flags", "then"), [("", "; sleep 600"), ("", "\nsleep 600"), ("--tag", "\nsleep 600")]
)
def test_memory_stays_flat_under_one_huge_line(flags, then):
    """The sleep, in the same job or the next, keeps every process there to be measured."""
    size = 300_000_000
    Path("jobs").write_text(f"head -c {size} /dev/zero{then}\n")
    with started(f"run -j2 {flags} --file jobs") as run:
        while size > 0:
            piece = run.stdout.read(1 << 20)
            assert piece
            size -= len(piece)
        sleepers(1)
        statuses = [Path(f"/proc/{pid}/status").read_text() for pid in procs.below()]
        peaks_kb = [int(re.search(r"VmHWM:\s*(\d+)", status)[1]) for status in statuses]
        run.terminate()
        run.communicate(timeout=30)
    assert max(peaks_kb) < 100_000


@pytest.mark.parametrize(
    "line", ["yes", "--range 1-1000000000 echo", "-j2 --shell 'echo {}; sleep {}' ::: 0 600 600"]
)
def test_a_reader_that_leaves_ends_the_run_quietly(line):
    with started(f"run {line}") as run:
        assert read_line(run.stdout)
        run.stdout.close()
        assert run.wait(30) == 128 + signal.SIGPIPE
        assert procs.below() == []
        assert run.stderr.read() == b""


@pytest.mark.parametrize("line", ["yes", "--range 1-1000000000 echo"])
def test_a_full_stdout_ends_the_run(line):
    with open("/dev/full", "wb") as full:
        result = sexton(f"run {line}", stdout=full)
    assert result.returncode == 1
    assert complaints(result)[-1] == "sexton: cannot write to stdout: No space left on device"


@pytest.mark.parametrize("closed", [(0,), (1,), (0, 1, 2)])
@pytest.mark.parametrize("values", ["a", "a b"])
def test_closed_streams(closed, values):
    def close():
        for fd in closed:
            os.close(fd)

    line = f"-k --shell 'cat && echo {{}} && touch {{}}' ::: {values}"
    assert output(line, preexec_fn=close).decode().split() == (
        [] if 1 in closed else values.split()
    )
    assert sorted(os.listdir()) == values.split()


# The summary


def test_the_summary_names_each_failure():
    result = sexton("run -j1 --file -", input=b"true\nexit 3\nkill -9 $$\n")
    assert result.returncode == 1
    assert complaints(result) == [
        "sexton: 1 of 3 jobs done, 2 failed",
        "  job 2 (exit 3): exit status 3",
        "  job 3 (kill -9 $$): killed by SIGKILL",
    ]


def test_the_summary_stays_short():
    lines = complaints(sexton("run --range 1-40 false"))
    assert (len(lines), lines[-1]) == (12, "  and 30 more")


def test_a_program_that_one_job_lacks_fails_that_job():
    result = sexton("run {} ::: true no-such-program")
    assert result.returncode == 1
    assert "cannot run 'no-such-program'" in complaints(result)[1]


def test_leftovers_are_swept_and_reported_but_fail_nothing():
    result = sexton("run --grace 0 --name untidy --shell", f"{DAEMON}; {DAEMON}")
    assert (result.returncode, procs.below()) == (0, [])
    assert complaints(result) == [
        "sexton: swept 2 leftover processes of 1 job",
        "  job 1 (untidy): left 2",
    ]
