"""A look for a mark misses nobody, whatever state it finds a process in."""

import contextlib
import os
import subprocess
import sys

import pytest
from support import procs

from sexton.contain.members import Marked
from sexton.contain.process import identify, table


@pytest.fixture
def mark():
    return f"MARK_{os.urandom(8).hex()}"


@contextlib.contextmanager
def marked(mark, *argv):
    # The mark comes last, after more than one read returns.
    env = {"PATH": os.environ["PATH"], "PADDING": "x" * 50_000, mark: "1"}
    with subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, process_group=0) as child:
        try:
            yield child
        finally:
            child.kill()


def look(mark):
    return [entry.process.pid for entry in Marked(mark)()]


def test_a_process_is_found_while_it_changes_its_program(mark):
    with marked(mark, *["env"] * 1000, "sleep", "600") as child:
        while True:
            assert look(mark) == [child.pid]
            if procs.command(child.pid) == "sleep 600":
                break


def test_a_process_that_is_exiting_is_waited_for(mark):
    # Small pages, as they take the kernel a while to free.
    script = """
import mmap, time
memory = mmap.mmap(-1, 400 << 20)
memory[::4096] = bytes(len(memory) // 4096)
print(flush=True)
time.sleep(600)
"""
    with marked(mark, sys.executable, "-c", script) as child:
        child.stdout.readline()
        child.kill()
        procs.until(lambda: not procs.command(child.pid))
        assert look(mark) == []
        assert not procs.alive(child.pid)


def test_a_process_is_found_after_its_first_thread_has_exited(mark):
    script = """
import ctypes, threading, time
threading.Thread(target=time.sleep, args=[600]).start()
ctypes.CDLL(None).pthread_exit(None)
"""
    with marked(mark, sys.executable, "-c", script) as child:
        procs.until(lambda: procs.state(child.pid) == "Z")
        assert look(mark) == [child.pid]


def test_an_empty_environment_is_no_cause_to_wait():
    with subprocess.Popen(["/bin/sleep", "600"], env={}) as child:
        procs.until(lambda: procs.command(child.pid) == "/bin/sleep 600")
        try:
            assert procs.until(lambda: table.environment(child.pid)) == [b""]
        finally:
            child.kill()


@pytest.mark.parametrize("older", [False, True])
def test_a_stranger_that_hangs_in_its_exit_delays_one_look_at_most(mark, monkeypatch, older):
    stranger, reads, environment = identify(os.getpid()), [], table.environment
    monkeypatch.setattr(
        table,
        "environment",
        lambda pid: reads.append(pid) if pid == stranger.pid else environment(pid),
    )
    tree = Marked(mark, since=stranger.start + older)
    assert tree() == []
    assert (len(reads) == 1) == older
    reads.clear()
    assert tree() == []
    assert len(reads) == 1
