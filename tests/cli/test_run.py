"""`sexton run`, without a terminal: inputs and flags, good and bad."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from support import procs
from support.cli import read_line, sexton, started, wait_for_file
from support.runs import complaints, output


@pytest.fixture(autouse=True)
def _work_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


# Inputs


@pytest.mark.parametrize(
    ("line", "stdin", "expected"),
    [
        ("echo once", b"", b"once\n"),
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
