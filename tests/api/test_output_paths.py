"""The options `stdout` and `stderr` send a job's stream straight to a file on its node."""

import ctypes
import os
import signal
import sys
from functools import partial
from pathlib import Path

import pytest
from support import cli, procs
from support.holdings import LISTEN, join

import sexton
from sexton.model.tasks import Command

BOTH = "echo out; echo err >&2; echo more"


def text(name):
    return Path(name).read_text() if os.path.exists(name) else None


def printed(job):
    done = job.result(30)
    return done.stdout, done.stderr


def print_in_every_way():
    print("python")
    print("error", file=sys.stderr)
    os.system("echo child")
    print("part", end="")
    ctypes.CDLL(None).printf(b" native")


def crash():
    print("last words", end="")
    signal.raise_signal(signal.SIGKILL)


def test_commands(here, pool):
    assert printed(pool.options(stdout="new/deep/out").command(BOTH)) == (b"", b"err\n")
    assert printed(pool.options(stderr="err").command(BOTH)) == (b"out\nmore\n", b"")
    assert (text("new/deep/out"), text("err")) == ("out\nmore\n", "err\n")

    os.symlink("both", "link")
    for other in ("both", "link", "/dev/stdout"):
        assert printed(pool.options(stdout="both", stderr=other).command(BOTH)) == (b"", b"")
        assert text("both") == "out\nerr\nmore\n"
    assert printed(pool.options(stderr="/dev/stdout").command(BOTH)) == (b"out\nerr\nmore\n", b"")
    assert printed(pool.options(stdout=os.devnull).command(BOTH)) == (b"", b"err\n")

    again = "[ $SEXTON_ATTEMPT = 2 ] && echo second || { echo the first; false; }"
    pool.options(stdout="again", retries=1).command(again).result(30)
    assert text("again") == "second\n"

    job = pool.options(stdout="live").command(f"echo soon; {cli.wait_for_file('go')}")
    procs.until(lambda: text("live") == "soon\n")
    Path("go").touch()
    assert job.wait(30) == "done"

    os.mkfifo("fifo")
    with open(os.open("fifo", os.O_RDWR), "rb") as reader:
        job = pool.options(stdout="fifo").command("head -c 300000 /dev/zero")
        assert reader.read(300_000) == bytes(300_000)
        assert job.wait(30) == "done"


def test_the_other_stream_of_a_command_may_be_passed_through(here, capfd, monkeypatch):
    monkeypatch.setattr("sexton.client.runner.Command", partial(Command, capture=False))
    with sexton.Pool(1) as pool:
        assert printed(pool.options(stdout="out").command(BOTH)) == (b"", b"")
    assert (text("out"), capfd.readouterr()) == ("out\nmore\n", ("", "err\n"))


def test_calls(here, capfd, monkeypatch, request):
    Path("loud.py").write_text("import os\nif 'SEXTON_JOB' in os.environ: print('imported')\n"
                               "def call(): pass")  # fmt: skip
    monkeypatch.syspath_prepend(here)
    loud = __import__("loud")
    request.addfinalizer(lambda: sys.modules.pop("loud"))
    with sexton.Pool(1) as pool:
        worker = pool.submit(os.getpid).result(30)
        pool.options(stdout="new/out").submit(print_in_every_way).result(30)
        assert text("new/out") == "python\nchild\npart native"
        pool.options(stdout="both", stderr="both").submit(print_in_every_way).result(30)
        pool.submit(print, "next").result(30)
        assert text("both") == "python\nerror\nchild\npart native"
        assert pool.submit(os.getpid).result(30) == worker

        pool.options(stdout="loud").submit(loud.call).result(30)
        pool.submit(print, "after an import").result(30)
        assert text("loud") == "imported\n"

        assert pool.options(stdout="crash").submit(crash).wait(30) == "failed"
        assert text("crash") == "last words"
    assert capfd.readouterr() == ("next\nafter an import\n", "error\n")


def test_a_file_that_cannot_be_opened_fails_the_job_unrun(here, pool):
    os.mkfifo("fifo")
    os.mkdir("folder")
    Path("file").touch()
    causes = {"fifo": "nobody reads", "folder": "Is a directory", "file/out": "Not a directory"}
    for name, cause in causes.items():
        given = pool.options(stdout="fine", stderr=name)
        for start in (partial(given.command, "touch ran"), partial(given.submit, os.mkdir, "ran")):
            error = str(start().exception(30))
            assert f"cannot write its stderr to '{here / name}'" in error and cause in error
    pool.submit(print, "next").result(30)
    assert (os.path.exists("ran"), text("fine")) == (False, "")


def test_on_a_service_and_on_several_nodes(service):
    service.up(f"-j1 {LISTEN}")
    with sexton.connect() as pool:
        (job := pool.options(stdout="call").submit(print_in_every_way)).result(30)
        (after := pool.submit(print, "next")).result(30)
        assert text("call") == "python\nchild\npart native"
        logs = [cli.sexton(f"logs {each.id}") for each in (job, after)]
        assert [(each.stdout, each.stderr) for each in logs] == [
            (
                b"",
                b"error\nsexton: the stdout of job 1 goes to %s\n" % bytes(Path("call").absolute()),
            ),
            (b"next\n", b""),
        ]

        join(service, pool, ["far"])
        os.mkdir("ranks")
        os.symlink(os.devnull, "ranks/device")
        ranks, script = pool.options(nodes=2, stderr="ranks/device"), "echo $SEXTON_RANK"
        ranks.options(stdout="ranks/command").command(script).result(30)
        ranks.options(stdout="ranks/call").submit(os.system, script).result(30)
    wanted = {"command": "0\n", "command.1": "1\n", "call": "0\n", "call.1": "1\n", "device": ""}
    assert {path.name: text(path) for path in Path("ranks").iterdir()} == wanted


def test_an_inline_pool_warns(here):
    with sexton.Pool(inline=True) as pool, pytest.warns(RuntimeWarning, match="stdout, stderr"):
        pool.options(stdout="out", stderr="err")
