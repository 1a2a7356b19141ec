"""`sexton run`, end to end, without a terminal."""

import hashlib
import os
import random
import re
import select
import signal
import subprocess
from pathlib import Path

import procs
import pytest
from cli import read_line, sexton, sleepers, started, wait_for_file

DAEMON = "(trap '' TERM; setsid sleep 600 &)"


@pytest.fixture(autouse=True)
def _work_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def output(line, *more, **given):
    """The stdout of a run that went well, and so had nothing to say."""
    result = sexton(f"run {line}", *more, **given)
    assert (result.returncode, result.stderr) == (0, b"")
    return result.stdout


def complaints(result):
    return result.stderr.decode().splitlines()


def controller(run):
    (pid,) = [pid for pid in procs.running("sexton.mains.early") if procs.parent(pid) == run.pid]
    return pid


# Inputs


@pytest.mark.parametrize(
    ("line", "stdin", "expected"),
    [
        ("echo once", b"unread\n", b"once\n"),
        ("echo {#} {} {.} {/} ::: d/a.x b", b"", b"1 d/a.x d/a a.x\n2 b b b\n"),
        ("echo ::: a b ::: 1 2", b"", b"a 1\na 2\nb 1\nb 2\n"),
        ("echo :::", b"", b""),
        ("--range 08-10 echo", b"", b"08\n09\n10\n"),
        ("echo {}", b"a b\r\n\ncaf\xe9\n", b"a b\ncaf\xe9\n"),
        ("-0 echo [{}]", b"a\nb\0\0", b"[a\nb]\n[]\n"),
        ("--table - echo {y} {x}", b'\xef\xbb\xbfx;y\r\n1;"a;b"\r\n\r\n2;c\r\n', b"a;b 1\nc 2\n"),
        ("--file -", b"echo a | tr a b\n# no\necho {}\n", b"b\n{}\n"),
        ("""--shell 'echo {} "{}"' ::: '$(echo x)'""", b"", b"$(echo x) $(echo x)\n"),
    ],
)
def test_input_form(line, stdin, expected):
    assert output(f"-k {line}", input=stdin) == expected


def test_a_job_starts_before_its_pipe_ends():
    with started("run echo {}", stdin=subprocess.PIPE) as run:
        for line in (b"a\n", b"b\n", b"c\n"):
            run.stdin.write(line)
            assert read_line(run.stdout) == line
        assert run.communicate(timeout=30) == (b"", b"")
        assert run.returncode == 0


def test_an_endless_pipe_is_read_only_a_little_ahead():
    with subprocess.Popen(["yes", "x" * 99], stdout=subprocess.PIPE) as source:
        with started("run -j2 echo {#} {}", stdin=source.stdout) as run:
            for _ in range(600):
                assert read_line(run.stdout).endswith(b"x\n")
            written = re.search(r"wchar: (\d+)", Path(f"/proc/{source.pid}/io").read_text())
            assert int(written[1]) < 500_000
            run.terminate()
            run.communicate(timeout=30)
        source.kill()


# Flags


def test_env_cwd_cpus_and_name_reach_the_job(tmp_path, monkeypatch):
    monkeypatch.setenv("KEPT", "k")
    Path("sub").mkdir()
    flags = "-j4 --cpus 3 --env A=1=2 --env B= --cwd sub --name fit"
    result = sexton(f"run {flags} --shell", 'echo "$KEPT $A [${B-unset}] $SEXTON_CPUS"; pwd; false')
    assert result.stdout.decode() == f"k 1=2 [] 3\n{tmp_path}/sub\n"
    assert "  job 1 (fit): exit status 1" in complaints(result)


@pytest.mark.parametrize("flags", ["-j3", "-j7 --cpus 2"])
def test_as_many_run_at_once_as_fit(flags):
    script = f"touch in{{}}; {wait_for_file('go')}; ls in* | wc -l; rm in{{}}"
    with started(f"run {flags} --range 1-9 --shell", script) as run:
        procs.until(lambda: len(os.listdir()) >= 3)
        Path("go").touch()
        stdout, _ = run.communicate(timeout=30)
    assert max(map(int, stdout.split())) == 3


def test_a_timeout_gives_a_job_its_grace():
    script = "trap 'echo saved; exit' TERM; sleep 600 & wait"
    result = sexton("run --timeout 0.5 --grace 10m --name slow --shell", script)
    assert (result.returncode, result.stdout) == (1, b"saved\n")
    assert "  job 1 (slow): timed out" in complaints(result)


def test_no_grace_is_no_chance_to_save():
    script = "trap 'sleep 3; echo saved' TERM; sleep 600 & wait"
    result = sexton("run --timeout 0.2 --grace 0 --shell", script)
    assert (result.returncode, result.stdout) == (1, b"")


def test_retries():
    script = "echo {} $SEXTON_ATTEMPT; [ $SEXTON_ATTEMPT = {} ]"
    result = sexton("run -k --retries 2 --name n --shell", script, ":::", "2", "9")
    assert (result.returncode, result.stdout) == (1, b"2 2\n9 3\n")
    assert complaints(result)[1:] == ["  job 2 (n): exit status 1, after 3 attempts"]


def test_output_comes_as_jobs_end():
    with started("run -j2 --file -", stdin=subprocess.PIPE) as run:
        run.stdin.write(f"{wait_for_file('go')}; echo 1\necho 2\n".encode())
        assert read_line(run.stdout) == b"2\n"
        Path("go").touch()
        assert run.communicate(timeout=30) == (b"1\n", b"")


def test_keep_order():
    lines = f"{wait_for_file('go')}; echo 1\necho 2\necho 3; touch go\n"
    assert output("-j2 --keep-order --file -", input=lines.encode()) == b"1\n2\n3\n"


@pytest.mark.parametrize("values", [["a"], ["a", "b"]])
def test_tag_begins_every_line_of_both_streams(values):
    result = sexton("run -k --tag --shell", "seq 9000; printf {}; echo oh >&2", ":::", *values)
    lines = [f"{value}\t{line}\n" for value in values for line in [*range(1, 9001), value]]
    assert result.stdout == "".join(lines).encode()
    assert complaints(result) == [f"{value}\toh" for value in values]


def test_no_job_starts_after_max_fails():
    result = sexton("run -j1 --max-fails 2 --range 1-50 --shell", "echo {}; [ {} = 2 ]")
    assert (result.returncode, result.stdout) == (1, b"1\n2\n3\n")
    assert complaints(result)[0] == "sexton: 1 of 50 jobs done, 2 failed, 47 not started"


def test_max_fails_cancels_what_runs():
    result = sexton("run -j2 --max-fails 1 --file -", input=b"sleep 600\nfalse\n")
    assert result.returncode == 1
    assert complaints(result)[0] == "sexton: 0 of 2 jobs done, 1 failed, 1 cancelled"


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


# Bad input


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("-j 0 touch ran", "'0'"),
        ("-j many touch ran", "'many'"),
        ("--max-fails -1 touch ran", "'-1'"),
        ("--retries 1.5 touch ran", "'1.5'"),
        ("--timeout soon touch ran", "'soon'"),
        ("--grace -3s touch ran", "'-3s'"),
        ("-j2 --cpus 64 touch ran", "64"),
        ("--env NOVALUE touch ran", "'NOVALUE'"),
        ("--cwd nowhere touch ran", "nowhere"),
        ("--tiemout 1 touch ran", "--tiemout"),
        ("--timeout", "--timeout"),
        ("", "no command"),
        ("no-such-program ::: a", "'no-such-program'"),
        ("./good.csv", "not executable"),
        ("'touch ran'", "--shell"),
        ("--range 9-1 touch", "9-1"),
        ("--range 1-2 touch ::: a", "--range"),
        ("--file missing.txt", "missing.txt"),
        ("--table good.csv touch {nmae}", "nmae"),
        ("--table bad.csv touch {name}", "line 3"),
    ],
)
def test_bad_input_is_one_line_and_starts_nothing(line, named):
    Path("good.csv").write_text("name,size\nran,1\n")
    Path("bad.csv").write_text("name,size\nran,1\nb,2,3\n")
    result = sexton(f"run {line}")
    assert (result.returncode, result.stdout) == (2, b"")
    (message,) = complaints(result)
    assert message.startswith("sexton: ")
    assert named in message
    assert sorted(os.listdir()) == ["bad.csv", "good.csv"]


def test_values_from_a_closed_stdin_are_bad_input():
    result = sexton("run echo {}", preexec_fn=lambda: os.close(0))
    (message,) = complaints(result)
    assert (result.returncode, "stdin" in message) == (2, True)


@pytest.mark.parametrize("good", [1, 3])
def test_a_bad_line_in_a_pipe_ends_the_run_after_the_jobs_before_it(good):
    result = sexton("run echo {}", input=b"a\n" * good + b"b\0\nc\n")
    assert (result.returncode, result.stdout) == (2, b"a\n" * good)
    (message,) = complaints(result)
    assert f"line {good + 1}" in message


# Signals


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_cancels_and_leaves_nothing(signum):
    script = "trap 'echo saved {}; exit' TERM; setsid sleep 600 & wait"
    with started("run -j2 -k --grace 10m --range 1-5 --shell", script) as run:
        sleepers(2)
        run.send_signal(signum)
        stdout, stderr = run.communicate(timeout=30)
    assert (run.returncode, procs.below()) == (128 + signum, [])
    assert stdout == b"saved 1\nsaved 2\n"
    assert stderr == b"sexton: 0 of 5 jobs done, 5 cancelled\n"


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGHUP])
def test_a_repeated_signal_does_not_cut_the_grace(signum):
    """`timeout` sends SIGTERM twice, and a closing terminal may bring two SIGHUPs."""
    script = f"trap 'echo asked; {wait_for_file('go')}; echo saved' TERM; sleep 600 & wait"
    with started("run --grace 10m --shell", script) as run:
        sleepers(1)
        run.send_signal(signum)
        assert read_line(run.stdout) == b"asked\n"
        run.send_signal(signum)
        status = Path(f"/proc/{run.pid}/status")
        procs.until(lambda: re.search(r"ShdPnd:\s*0+\n", status.read_text()))
        Path("go").touch()
        assert run.communicate(timeout=30)[0] == b"saved\n"


@pytest.mark.parametrize("values", ["1", "1 2"])
def test_sigterm_ends_a_run_whose_reader_has_stalled(values):
    reader, writer = os.pipe()
    with (
        open(reader),
        open(writer, "w"),
        started(f"run --grace 0 seq {{}} 200000 ::: {values}", stdout=writer, stderr=writer) as run,
    ):
        procs.until(lambda: not select.select([], [writer], [], 0)[1])
        run.terminate()
        assert (run.wait(10), procs.below()) == (128 + signal.SIGTERM, [])


def test_nohup_is_honoured():
    def ignore():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)

    with started("run --shell", f"echo up; {wait_for_file('go')}", preexec_fn=ignore) as run:
        read_line(run.stdout)
        run.send_signal(signal.SIGHUP)
        Path("go").touch()
        assert run.wait(30) == 0


def test_sigkill_leaves_nothing(temporary):
    with started("run -j2 --grace 0.1 --range 1-5 --shell", f"{DAEMON}; sleep 600; : {{}}") as run:
        sleepers(4)
        run.kill()
    procs.until(lambda: not procs.below())
    assert os.listdir(temporary) == []


@pytest.mark.parametrize("jobs", [1, 1000])
def test_a_killed_controller_ends_the_run_and_is_named_once(jobs):
    with started(f"run -j2 --range 1-{jobs} --shell", f"{DAEMON}; sleep 600; : {{}}") as run:
        sleepers(2 * min(jobs, 2))
        os.kill(controller(run), signal.SIGKILL)
        _, stderr = run.communicate(timeout=30)
    assert (run.returncode, procs.below()) == (1, [])
    assert stderr.endswith(b"sexton: the pool cannot go on: its controller ended, with SIGKILL\n")
    assert stderr.count(b"controller") == 1


def test_a_killed_controller_ends_a_run_that_waits_for_input():
    with started("run echo {}", stdin=subprocess.PIPE) as run:
        run.stdin.write(b"a\n")
        read_line(run.stdout)
        os.kill(controller(run), signal.SIGKILL)
        assert run.wait(10) == 1
        assert b"its controller ended, with SIGKILL" in run.stderr.read()


def test_jobs_inherit_no_ignored_or_blocked_signal():
    masks = output("grep -E 'Sig(Ign|Blk)' /proc/self/status").split()[1::2]
    assert [int(mask, 16) & 0x7FFFFFFF for mask in masks] == [0, 0]  # libc owns 32 and 33
