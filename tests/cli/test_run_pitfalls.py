"""What a user of GNU parallel or bash types at `run` and `submit` works, or is told why not."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import procs
from support.cli import COMMAND, reset_signals, sexton, started, wait_for_file
from support.runs import complaints, output

from sexton import Pool
from sexton.contain import capacity


@pytest.fixture(autouse=True)
def _work_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def typed(line):
    """Runs a line in bash."""
    script = f'sexton() {{ {shlex.join(COMMAND)} "$@"; }}; {line}'
    return subprocess.run(
        ["bash", "-c", script], capture_output=True, stdin=subprocess.DEVNULL, timeout=60
    )


def program(name, text):
    Path(name).write_bytes(text)
    Path(name).chmod(0o755)


def assert_refused(result, *words):
    (message,) = complaints(result)
    assert (result.returncode, result.stdout) == (2, b"")
    assert all(word in message for word in words), message


# Bash


def test_a_redirection_of_bash_loses_no_work():
    line = "'(echo out; echo err >&2) &> {}.log' ::: a"
    assert output(f"--bash {line}") == b""
    assert Path("a.log").read_text() == "out\nerr\n"


def test_an_exported_function_runs_with_bash_and_is_named_without():
    start = "greet() { echo hi $1; }; export -f greet; sexton run -k"
    assert typed(f"{start} --bash greet ::: a b").stdout == b"hi a\nhi b\n"
    assert_refused(typed(f"{start} greet ::: a b"), "exported function", "--bash")
    result = typed(f"{start} --shell greet ::: a b")
    if result.stdout != b"hi a\nhi b\n":  # as it is where /bin/sh is bash
        assert_refused(result, "exported function greet", "--bash")


def test_process_substitution_is_a_source_but_no_argument():
    assert typed("sexton run -k echo :::: <(seq 2) ::::+ <(seq 3 4)").stdout == b"1 3\n2 4\n"
    assert_refused(typed("sexton run cat ::: <(echo a)"), "process substitution")
    assert_refused(typed("sexton run --shell cat --file=<(echo a)"), "process substitution")
    assert_refused(typed("echo a | sexton run cat /dev/stdin"), "/dev/stdin would be empty")
    assert output("--shell 'echo a | cat /dev/stdin /dev/fd/3 3</dev/null'") == b"a\n"


# Stdin


@pytest.mark.parametrize(
    "line",
    [
        "echo a | sexton run echo once",
        "echo a >f; sexton run echo once <f",
        "echo a | exec {python} run echo ::: once",
        "until [ -e go ]; do sleep .01; done | exec {python} run sh -c 'echo once; touch go'",
    ],
)
def test_input_that_is_ignored_is_pointed_out(line):
    result = typed(line.replace("{python}", shlex.join(COMMAND)))
    assert (result.returncode, result.stdout) == (0, b"once\n")
    (message,) = complaints(result)
    assert "stdin is ignored" in message


def test_a_loop_around_sexton_keeps_its_input():
    result = typed(
        "seq 2 >f; while read n; do sexton run echo $n; done <f; "
        "seq 3 4 | while read n; do sexton run echo ::: $n; done"
    )
    assert (result.stdout, result.stderr) == (b"1\n2\n3\n4\n", b"")


def test_a_command_with_braces_of_its_own():
    Path("f").touch()
    result = sexton("run find f -exec echo {} ;")
    assert (result.returncode, result.stdout) == (0, b"")
    assert b"nothing ran" in result.stderr
    assert output("--literal find f -exec echo {} ;") == b"f\n"


# Scripts

BROKEN = [
    (b"#!/bin/sh\r\necho hi\r\n", "CRLF line ends"),
    (b"#!/no/such -x\necho hi\n", "the interpreter '/no/such'"),
]


@pytest.mark.parametrize(("text", "said"), [*BROKEN, (b"#!/usr/bin/env sh\r\n", "CRLF")])
def test_a_script_that_cannot_start_is_refused(text, said):
    program("job", text)
    assert_refused(sexton("run ./job ::: a b"), said)


@pytest.mark.parametrize(("text", "said"), BROKEN)
def test_the_node_explains_such_a_script_too(text, said):
    program("job", text)
    with Pool(1) as pool:
        assert said in str(pool.options(env={"PATH": os.getcwd()}).command(["job"]).exception(30))


@pytest.mark.parametrize("command", ["./job", "sh job", "--bash ./job"])
def test_a_shell_script_that_starts_despite_crlf_is_pointed_out(command):
    program("job", b"echo hi\r\n")
    result = sexton(f"run {command}")
    assert (result.returncode, result.stdout) == (0, b"hi\r\n")
    assert "CRLF" in complaints(result)[0]


def test_a_script_without_an_interpreter_line_runs():
    program("job", b"echo hi $1\n")
    assert output("./job ::: a") == b"hi a\n"


# Flags


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("run --pipe wc", "split"),
        ("run -kX echo ::: a", "xargs -n"),
        ("run --colsep , echo {1}", "--table"),
        ("run -a f echo", ":::: FILE"),
        ("run --joblog=log echo ::: a", "--state"),
        ("submit -j4 echo ::: a", "a flag of run"),
        ("run cd /", "--shell"),
        ("run --fetch {%}.out true ::: a", "use {#}"),
    ],
)
def test_what_sexton_lacks_is_refused_with_advice(line, said):
    assert_refused(sexton(line), said)


@pytest.mark.parametrize(("jobs", "factor", "more"), [("+2", 1, 2), ("200%", 2, 0), ("-999", 0, 1)])
def test_jobs_may_count_from_the_cpus(jobs, factor, more):
    cpus = capacity.cpus() * factor + more
    assert output(f"-j {jobs} --cpus {cpus} true") == b""
    assert sexton(f"run -j {jobs} --cpus {cpus + 1} true").returncode == 2


VALUES = ["a", "2", "x=1", "b c", "it's", '"$(touch x)`\\', "line\nE", "", "!!", "a,b"]


@pytest.mark.parametrize(
    "command",
    [
        "printf [%s]",
        "--shell 'printf [%s] {} \"<{}>\" x{}y {}>/dev/stdout'",
        "--shell 'cd /; x=1; printf [%s] $x{} \"`printf %s {}`\"; exit'",
        "--bash 'printf [%s] {}{,.bak} {{},z} $(({#} + {%}))'",
    ],
)
def test_a_dry_run_prints_what_a_shell_would_run_alike(command):
    lines = output(f"--dry-run --state kept {command} :::", *VALUES)
    assert os.listdir() == []
    assert subprocess.check_output(["sh", "-c", lines]) == output(f"-kj1 {command} :::", *VALUES)


def test_a_dry_run_is_readable_and_needs_no_service():
    done = sexton("submit --dry-run --shell 'gzip <{} >{.}.gz' ::: a.txt 'b c.txt'")
    assert (done.returncode, done.stdout) == (0, b"gzip <a.txt >a.gz\ngzip <'b c.txt' >'b c'.gz\n")


# Slots

# `mkdir` fails if a running job has the same number.
HOLD = f"mkdir slot{{%}} && {wait_for_file('go')} && rmdir slot{{%}} && echo $(({{%}} + 0))"


def release_at(count):
    procs.until(lambda: len(list(Path().glob("slot*"))) == count)
    Path("go").touch()


@pytest.mark.parametrize("flags", ["-j3", "-j7 --cpus 2", "--pilot local --pilot-cpus 3"])
def test_running_jobs_have_the_lowest_slots_and_share_none(flags):
    with started(f"run {flags} --range 1-60 --shell", HOLD) as run:
        release_at(3)
        stdout, stderr = run.communicate(timeout=60)
    assert run.returncode == 0, stderr
    assert set(stdout.split()) == {b"1", b"2", b"3"}


def test_submits_share_the_slots_of_a_node(service):
    service.up()
    ids = [int(service.ok("submit --range 1-1 --shell", HOLD)) for _ in range(2)]
    release_at(2)
    service.ok("wait 1-2")
    assert sorted(service.ok(f"logs {each}") for each in ids) == ["1\n", "2\n"]
    service.ok("submit echo gpu{%} ::: a")
    service.ok("wait 3")
    assert (service.ok("logs 3"), service.job(3)["command"]) == ("gpu1\n", ["echo", "gpu{%}"])


def test_a_slot_is_no_part_of_what_resumes():
    script = "echo {} {%} >>log"
    assert output("-j3 --state kept --range 1-9 --shell", script) == b""
    assert b"9 of 9" in sexton("run -j1 --state kept --range 1-9 --shell", script).stderr
    assert len(Path("log").read_text().splitlines()) == 9


# The end and the start


@pytest.mark.parametrize("flags", ["-j2", "--pilot local --pilot-cpus 2"])
def test_housekeeping_that_fails_last_fails_the_run(flags):
    result = sexton(f"run {flags} --housekeeping 'exit 3' echo done")
    assert (result.returncode, result.stdout) == (1, b"done\n")
    assert b"the housekeeping failed: exit status 3" in result.stderr


INTERRUPTED = """
import os, runpy, signal, sys

class Interrupter:
    def __del__(self):  # where a KeyboardInterrupt is printed and dropped
        os.kill(os.getpid(), signal.SIGINT)

    @staticmethod
    def find_spec(name, *_):
        if name == module:
            Interrupter()

module = sys.argv.pop(1)
sys.meta_path.insert(0, Interrupter)
runpy.run_module("sexton", run_name="__main__")
"""


@pytest.mark.parametrize("module", ["click", "sexton.cli.output.status", "msgspec"])
def test_ctrl_c_during_imports_is_a_quiet_exit(module):
    command = [sys.executable, "-c", INTERRUPTED, module, "run", "true"]
    done = subprocess.run(command, capture_output=True, preexec_fn=reset_signals)
    assert (done.returncode, done.stderr) == (128 + signal.SIGINT, b"")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--bash -- 'echo out.$PARALLEL_SEQ {}' ::: a", "write {#}"),
        ("--bash -- 'echo $GPU{}' ::: 1", "no part of its name"),
        ("-- echo {0} ::: a", "write {} for the value"),
        ('-- echo ::: "$(seq 3)"', "is one value"),
    ],
)
def test_what_parallel_would_read_otherwise_runs_with_a_warning(line, words):
    result = typed(f"sexton run {line}")
    (message,) = complaints(result)
    assert result.returncode == 0 and words in message
