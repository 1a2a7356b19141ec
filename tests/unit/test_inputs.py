"""Sources and placeholders, without a shell or a table's quirks."""

import os
import subprocess
import sys
from contextlib import contextmanager
from itertools import islice

import pytest

from sexton.cli.inputs import InputError, plan


def make(*words, shell=False, table=None, span=None, file=None, null=False):
    return plan(words, shell=shell, table=table, span=span, file=file, null=null)


def argvs(planned):
    return [item.argv for item in planned.items]


@contextmanager
def as_stdin(descriptor):
    saved = os.dup(0)
    os.dup2(descriptor, 0)
    try:
        yield
    finally:
        os.dup2(saved, 0)
        os.close(saved)


@pytest.fixture
def pipe():
    reader, writer = os.pipe()
    with open(reader, "rb"), open(writer, "wb", buffering=0) as stream, as_stdin(reader):
        yield stream


@pytest.fixture
def redirect(tmp_path):
    path = tmp_path / "stdin"
    path.touch()
    with path.open("rb") as stream, as_stdin(stream.fileno()):
        yield path.write_bytes


def test_a_command_alone_runs_once():
    planned = make("echo", "a b", "")
    name = "echo 'a b' ''"
    assert [item[:4] for item in planned.items] == [(1, ["echo", "a b", ""], name, name)]
    assert (planned.total, planned.program) == (1, "echo")


def test_lists_give_their_product():
    planned = make("echo", ":::", "a", "b", ":::", "1", "2")
    assert planned.total == 4
    assert list(planned.items)[2][:4] == (3, ["echo", "b", "1"], "b 1", "echo b 1")


def test_an_empty_list_is_no_jobs():
    planned = make("echo", ":::", "a", ":::")
    assert (planned.total, argvs(planned)) == (0, [])


def test_a_vast_product_is_lazy():
    planned = make("echo", "{#}", *[":::", *"0123456789"] * 20)
    assert (planned.total, next(planned.items).argv) == (10**20, ["echo", "1"])


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("{}", ["d.1/a.tar.gz", "x/{#}/"]),
        ("-{}", ["-d.1/a.tar.gz x/{#}/"]),
        ("{.}", ["d.1/a.tar", "x/{#}/"]),
        ("{/}", ["a.tar.gz", "{#}"]),
        ("{#}:{2}:{3}", ["1:x/{#}/:{3}"]),
        ('{"n": {#}}', ['{"n": 1}']),
    ],
)
def test_placeholders(word, expected):
    assert argvs(make("p", word, ":::", "d.1/a.tar.gz", ":::", "x/{#}/")) == [["p", *expected]]


@pytest.mark.parametrize(
    "word", ["{print $1}", "${HOME}", "${#}", "{a,b}", '{"a": 1}', "{name}", "{1}", "{ }"]
)
def test_other_braces_are_left_alone(word):
    assert argvs(make("p", word, span="7-7")) == [["p", word, "7"]]


def test_the_program_is_known_only_when_fixed():
    assert make("./{}", ":::", "a").program is None
    assert make("echo", shell=True).program is None


@pytest.mark.parametrize(
    ("span", "total", "first"),
    [("0-10", 11, ["0", "1"]), ("09-100", 92, ["09", "10"]), (f"1-{10**30}", 10**30, ["1", "2"])],
)
def test_ranges(span, total, first):
    planned = make("echo", span=span)
    assert (planned.total, [item.tag for item in islice(planned.items, 2)]) == (total, first)


@pytest.mark.parametrize(
    ("words", "flags", "message"),
    [
        (["p"], {"span": "1\n..5"}, r"'1\\n..5' is not two whole numbers"),
        (["p"], {"span": "-1-5"}, "negative"),
        (["p"], {"span": "5-1"}, "backwards"),
        (["p", ":::", "a"], {"span": "1-2"}, "::: and --range"),
        (["p"], {"table": "t", "null": True}, "--table and -0"),
        (["p"], {"file": "f"}, "'p' was given too"),
        ([":::", "a"], {}, "no command"),
        ([], {"file": "/no/such"}, "'/no/such': No such file"),
        (["p"], {"table": "/"}, "Is a directory"),
        (["p", "{}{}", ":::", "a", "é" * 40_000], {}, "128 KiB"),
    ],
)
def test_bad_usage_is_one_line(words, flags, message):
    with pytest.raises(InputError, match=message) as raised:
        make(*words, **flags)
    assert str(raised.value).isprintable()
    assert len(str(raised.value)) < 300


def test_a_command_file(tmp_path):
    path = tmp_path / "commands"
    path.write_bytes(b"\xef\xbb\xbf# note\r\n\r\necho {} ::: a\r  # more\n-x")
    planned = make(file=str(path))
    with path.open("a") as stream:
        stream.write("\necho late\n")
    first, second = planned.items
    assert planned.total == 2
    line = "echo {} ::: a"
    assert first[:4] == (1, ["/bin/sh", "-c", line, "sh"], line, line)
    assert second.argv[2] == " -x"


def test_redirected_lines_are_counted_from_where_stdin_stands(redirect):
    redirect(b"skip\n\xef\xbb\xbf a \r\n\r\n  \n\xff\rb")
    os.read(0, 5)
    planned = make("p", "{}")
    assert planned.total == 2
    assert [os.fsencode(item.tag) for item in planned.items] == [b" a ", b"\xff\rb"]


def test_null_strips_nothing(redirect):
    redirect(b"\xef\xbb\xbfa\r\n\0\0 \xff")
    found = [os.fsencode(argv[1]) for argv in argvs(make("p", null=True))]
    assert found == [b"\xef\xbb\xbfa\r\n", b"", b" \xff"]


@pytest.mark.parametrize(
    ("data", "message"), [(b"a\nb\0c\0", "line 2: .* use -0"), ("a\n".encode("utf-16"), "UTF-16")]
)
def test_a_bad_file_on_stdin_stops_the_plan(redirect, data, message):
    redirect(data)
    with pytest.raises(InputError, match=message):
        make("p", "{}")


@pytest.mark.parametrize("null", [False, True])
def test_the_longest_value_is_what_linux_takes(redirect, null):
    redirect(b"x" * 131_071)
    assert subprocess.call(argvs(make("true", "{}", null=null))[0]) == 0
    redirect(b"x" * 131_072)
    os.lseek(0, 0, os.SEEK_SET)
    with pytest.raises(InputError, match="128 KiB"):
        make("true", "{}", null=null)


@pytest.mark.parametrize(
    ("words", "flags", "header", "ending"),
    [
        (["p", "{}"], {}, b"", b"\n"),
        (["p"], {"null": True}, b"", b"\0"),
        ([], {"file": "-"}, b"", b"\r\n"),
        (["p", "{n}"], {"table": "-"}, b"Title\n\nn\n", b"\n"),
        (["p"], {"table": "-"}, b"n\n", b"\n"),
    ],
)
def test_a_pipe_yields_each_item_at_once(pipe, words, flags, header, ending):
    pipe.write(header)
    planned = make(*words, **flags)
    assert planned.total is None
    for value in "ab":
        pipe.write(value.encode() + ending)
        assert next(planned.items).tag == value
    pipe.close()
    assert list(planned.items) == []


def test_a_non_blocking_pipe_is_waited_for(pipe):
    os.set_blocking(0, False)
    with subprocess.Popen(["sh", "-c", "sleep 0.1; echo late"], stdout=pipe):
        pipe.close()
        assert argvs(make("p", "{}")) == [["p", "late"]]


@pytest.mark.parametrize("flags", [{}, {"null": True}, {"table": "-"}])
def test_an_endless_line_is_refused(flags):
    endless = subprocess.Popen(["sh", "-c", "yes | tr -d '\\n'"], stdout=subprocess.PIPE)
    with endless, as_stdin(endless.stdout.fileno()), pytest.raises(InputError, match="KiB"):
        argvs(make("p", "{}", **flags))


READER = """
import fcntl, os, sys, termios, threading
from sexton.cli.inputs import InputError, plan

def start():
    return plan(["p", "{}"], shell=False, table=None, span=None, file=None, null=False).items

def take_terminal():
    os.setsid()
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)

def go_to_background():
    if child := os.fork():
        if os.WIFSTOPPED(os.waitpid(child, os.WUNTRACED)[1]):
            os.kill(child, 9)
            os.wait()
        os._exit(0)
    os.setpgid(0, 0)

try:
    exec(sys.argv[1])
except InputError as error:
    print(error)
"""


def child(code, stdin, prefix=()):
    command = [*prefix, sys.executable, "-c", READER, code]
    return subprocess.check_output(command, stdin=stdin, text=True, timeout=30)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("print(next(start()).tag)", "typed"),
        ("go_to_background(); start()", "not in its foreground"),
        ("items = start(); go_to_background(); next(items)", "not in its foreground"),
    ],
)
def test_a_terminal_is_read_only_from_the_foreground(code, expected):
    keyboard, terminal = os.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal, "rb"):
        keys.write(b"typed\n")
        assert expected in child("take_terminal(); " + code, terminal)


def test_closed_stdin_is_named_even_when_its_number_is_reused():
    closed = ["sh", "-c", 'exec "$@" <&-', "sh"]
    assert "stdin, which is closed" in child("f = open(os.devnull); start()", None, closed)


def test_a_thread_waiting_on_stdin_does_not_spoil_the_exit(pipe):
    pipe.write(b"a\n")
    code = (
        "items = start(); print(next(items).tag);"
        "thread = threading.Thread(target=list, args=[items], daemon=True);"
        "thread.start(); thread.join(0.1)"
    )
    assert child(code, 0) == "a\n"
