"""Lists and placeholders give the jobs that GNU parallel gives, or sexton says why not."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

from sexton.cli.inputs import InputError, plan

FILES = {"two": "1\n2\n", "three": "x y\nd/z.gz\nw\n", "gap": "a\n\nc\n", "nul": "a\nb\0c\0"}
FILES |= {"empty": "", "mac": "a\rb\r"}
PATHS = "a.txt d/a.tar.gz /a /d/e/a.b ./a ../d.x/a d//a 'd e/a b.c' a."


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).write_text(text)


def make(line, **flags):
    defaults = {"shell": False, "table": None, "span": None, "file": None, "null": False}
    return plan(shlex.split(line), **defaults | flags)


def argvs(line, **flags):
    planned = make(line, **flags)
    found = [item.argv for item in planned.items]
    assert planned.total == len(found)
    return found


def of_parallel(line, *flags):
    command = ["parallel", "--will-cite", "--dry-run", "-k", "-q", *flags, *shlex.split(line)]
    env = os.environ | {"HOME": os.getcwd()}
    printed = subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True, env=env)
    return list(map(shlex.split, printed.splitlines()))


@pytest.mark.parametrize(
    "line",
    [
        "p ::: a b :::+ 1 2",
        "p ::: a b :::+ 1 2 ::: x y :::+ p q",
        "p :::+ a b",
        "p :::: two three",
        "p ::: a b ::::+ two two",
        "p ::::+ two two",
        "p {#} {3} {2} {1} :::: three ::: a b ::::+ two",
        "p {-1} {-2} {-1/.} ::: a b :::: three",
        "p {//} {/.} ::: d/a.b ::: e/f/c.d",
        "p {//} ::: / a/ a/b/ //a a/b// .. ''",
        f"p {{.}} {{/}} {{//}} {{/.}} ::: {PATHS}",
        f"p {{2.}}-{{2/}} {{2//}}/{{2/.}}.{{1}} ::: x ::: {PATHS}",
    ],
)
def test_the_same_jobs_in_silence(line, capfd):
    assert argvs(line) == of_parallel(line) != []
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("p ::: a b c :::+ 1 2", "'c' and any values after it are left out"),
        ("p ::: a :::+ 1 2 :::+ x y z", "'2' and any"),
        ("p :::: three ::::+ two", "'w' and any"),
        ("p ::: q :::: two ::::+ three", "'w' and any"),
        ("p :::: gap ::::+ three", "'gap', line 2: a blank line is an empty value"),
    ],
)
def test_the_same_jobs_with_one_warning(line, said, capfd):
    assert argvs(line) == of_parallel(line)
    (message,) = capfd.readouterr().err.splitlines()
    assert said in message


def test_columns_take_modifiers():
    Path("t").write_text("in,out\nd/a.wav,e/b.x\n")
    line = "p {in.} {in/} {out//} {out/.} {-1}"
    expected = of_parallel(f"{line} :::: t", "--header", ":", "--colsep", ",")
    assert argvs(line, table="t") == expected == [["p", "d/a", "a.wav", "e", "b", "e/b.x"]]


def test_a_column_whose_name_ends_like_a_modifier_is_itself():
    Path("t").write_text("Title,x\n\nNo.,No,%\n1.5,2.5,9\n")
    assert argvs("p {No.} {No..} {%}", table="t") == [["p", "1.5", "1", "9"]]


def test_files_of_nul_separated_values():
    assert argvs("p :::: nul", null=True) == [["p", "a\nb"], ["p", "c"]]


def test_a_lone_value_is_number_one_beside_a_modified_one():
    assert argvs("p {1} {1/.}", span="7-7") == [["p", "7", "7"]]


@pytest.mark.parametrize(
    ("line", "flags", "expected", "said"),
    [
        ("p :::: gap", {}, ["p a", "p c"], "line 2: a blank line is skipped"),
        ("p ::: a b :::", {}, [], "a list is empty"),
        ("p :::: empty", {}, [], "a list is empty"),
        ("p :::: mac", {}, ["p a\rb"], "line 1: a lone CR"),
        ("p {1}", {"span": "7-7"}, ["p {1} 7"], "write {} for the value"),
        ("p {3} {} ::: a", {}, ["p {3} a"], "{3} names no list"),
        ("p {..} ::: a", {}, ["p {..} a"], "--plus"),
        ("p {%.gz} ::: a", {}, ["p {%.gz} a"], "--plus"),
        ("p {/a/b} ::: a", {}, ["p {/a/b} a"], "--plus"),
        ("find {} -exec ls {} + ::: d", {}, ["find d -exec ls d +"], "find -exec"),
        ("cat {} | wc ::: a", {}, ["cat a | wc"], "add --shell"),
        ("grep x {} > {}.out ::: a", {}, ["grep x a > a.out"], "add --shell"),
        ("sort -u 2>/dev/null", {}, ["sort -u 2>/dev/null"], "add --shell"),
        ("make && make test", {}, ["make && make test"], "add --shell"),
        ("'gzip {}' ::: a", {}, ["gzip a"], "add --shell"),
    ],
)
def test_what_may_be_meant_stays_with_a_warning(line, flags, expected, said, capfd):
    assert list(map(" ".join, argvs(line, **flags))) == expected
    (message,) = capfd.readouterr().err.splitlines()
    assert said in message


@pytest.mark.parametrize(
    "command",
    [
        "grep -E '[0-9]{3}-a{2}'",
        "grep -c '>'",
        "cut -d '|' -f 1",
        "tr ';' ,",
        "expr 1 '<'",
        "ssh host ls '|' wc",
        "find . -exec true ';' -name",
        "git diff @{-1}",
        "pip install 'x>=1' '<b>'",
        """python -c 'print("{0} {2} {:3}".format(1, 2, 3))'""",
        "awk '{a,b}'",
        "sed '/a/{/b/d}'",
    ],
)
def test_what_is_the_programs_own_passes_in_silence(command, capfd):
    assert argvs(f"{command} ::: v") == [[*shlex.split(command), "v"]]
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("line", "flags", "message"),
    [
        ("p '{= s/a/b/ =}' ::: a", {}, "Perl"),
        ("p {= s/a/b/ =} ::: a", {"shell": True}, "Perl"),
        ("p '{1=$_=lc=}' ::: a", {}, "Perl"),
        ("p {+.} ::: a", {}, "--plus"),
        ("p {#}/{##} ::: a", {}, "--plus"),
        ("p {0#} ::: a", {}, "--plus"),
        ("p {3.} ::: a ::: b", {}, "only 2 values"),
        ("p {tree/}", {"table": "two"}, "names no column"),
        ("p ::::", {}, "names no file"),
        ("p :::: two nowhere", {}, "'nowhere': No such file"),
        ("p :::: - -", {}, "stdin is named twice"),
        ("p :::: two", {"span": "1-2"}, ":::: and --range"),
        ("p :::: nul", {}, "line 2: .* use -0"),
        ("p ::: a", {"comment": "#"}, "needs --table"),
        ("echo {1..{}} ::: 3", {"bash": True}, "seq"),
    ],
)
def test_what_cannot_be_meant_is_refused(line, flags, message):
    with pytest.raises(InputError, match=message):
        make(line, **flags)


@pytest.mark.parametrize("shell", [False, True])
def test_a_literal_command_gets_its_values_at_the_end(shell, capfd):
    (item,) = make("echo {} {+.} {1.} ::: a", literal=True, shell=shell).items
    assert subprocess.check_output(item.argv) == b"{} {+.} {1.} a\n"
    assert capfd.readouterr().err == ""
