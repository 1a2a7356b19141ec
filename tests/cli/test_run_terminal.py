"""`sexton run`, typed into a shell with job control, on a real terminal."""

import fcntl
import os
import re
import select
import shlex
import subprocess
import termios
from pathlib import Path

import pytest
from support import procs
from support.cli import COMMAND, reset_signals, sleepers, wait_for_file

CTRL_C, CTRL_D, CTRL_Z = "\x03", "\x04", "\x1a"


def take_terminal():
    reset_signals()
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


class Terminal:
    def __init__(self):
        self._master, slave = os.openpty()
        termios.tcsetwinsize(slave, (24, 80))
        self._shell = subprocess.Popen(
            ["bash", "--norc", "--noediting", "+o", "history", "-i"],
            stdin=slave,
            stdout=slave,
            stderr=slave,
            env=os.environ | {"PS1": "", "TERM": "xterm", "LC_ALL": "C.UTF-8"},
            start_new_session=True,
            preexec_fn=take_terminal,
        )
        os.close(slave)
        self._received = b""
        self.type("stty -echo; echo ready $?\n")
        self.expect("ready 0")
        self._received = b""

    def type(self, keys):
        os.write(self._master, keys.encode())

    def run(self, line, then="; echo status=$?"):
        self.type(f"{shlex.join(COMMAND)} run {line} {then}\n")

    def written(self):
        """All so far, without colours."""
        while select.select([self._master], [], [], 0)[0]:
            self._received += os.read(self._master, 1 << 16)
        return re.sub(r"\x1b\[[\d;]*m", "", self._received.decode(errors="replace"))

    def screen(self):
        """The lines as they look now."""
        return [line.rpartition("\r\x1b[K")[2] for line in self.written().split("\r\n")]

    def expect(self, pattern):
        try:
            return procs.until(lambda: re.search(pattern, self.written()), 15)
        except AssertionError:
            pytest.fail(f"no {pattern!r} in {self.screen()}")

    def status(self):
        return int(self.expect(r"status=(\d+)\r\n")[1])

    def others(self):
        return [pid for pid in procs.below() if pid != self._shell.pid]

    def hang_up(self):
        if self._shell.returncode is None:
            os.close(self._master)
            self._shell.wait(30)


@pytest.fixture
def terminal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    terminal = Terminal()
    yield terminal
    terminal.hang_up()


def test_the_bar_shows_progress_and_leaves_only_the_output(terminal):
    script = f"[ {{}} != 3 ] || {wait_for_file('go')}; printf out{{}}; [ {{}} != 2 ]"
    terminal.run(f"-j1 --name n --range 1-4 --shell '{script}'")
    terminal.expect(r"━.* 2/4  1 failed  [\d.]+/s  0:00:\d\d left")
    Path("go").touch()
    terminal.status()
    assert terminal.screen() == [
        *("out1", "out2", "out3", "out4"),
        "sexton: 3 of 4 jobs done, 1 failed",
        "  job 2 (n): exit status 1",
        "status=1",
        "",
    ]


def test_the_rate_counts_from_the_start_of_the_run(terminal):
    """Jobs that sleep for 0.01 s in turn cannot end at over 100 a second."""
    terminal.run("-j1 sleep ::: 0.01 0.01 0.01 600")
    rate = terminal.expect(r"[123]/4  ([\d.,]+)/s")[1]
    terminal.type(CTRL_C)
    terminal.status()
    assert float(rate.replace(",", "")) <= 100


def test_the_bar_counts_a_pipe_and_stays_out_of_stdout(terminal):
    source = f"<(echo a; echo b; {wait_for_file('go')})"
    terminal.run(f"-k echo {{}} > out < {source}")
    terminal.expect(r"2  [\d.]+/s  0:00:\d\d so far")
    Path("go").touch()
    assert terminal.status() == 0
    assert Path("out").read_bytes() == b"a\nb\n"


def test_no_bar_erases_values_as_they_are_typed(terminal):
    terminal.run("-j1 --shell 'sleep 0.2; echo got {}'")
    procs.until(lambda: procs.running("sexton.mains.early"))
    terminal.type(f"a\nb\n{CTRL_D}")
    assert terminal.status() == 0
    after_any_warning = terminal.written().rpartition("own\r\n")[2]
    assert after_any_warning == "got a\r\ngot b\r\nstatus=0\r\n"


def test_a_run_that_waits_for_typed_values_says_so(terminal):
    terminal.run("python -c 'print({})'")
    terminal.expect("reading values from the terminal")
    terminal.type(CTRL_D)
    assert terminal.status() == 0


def test_ctrl_c_cancels(terminal):
    script = 'trap "echo saved {}; exit" TERM; sleep 600 & wait'
    terminal.run(f"-j2 -k --grace 10m --range 1-3 --shell '{script}'")
    sleepers(2)
    terminal.type(CTRL_C)
    assert (terminal.status(), terminal.others()) == (130, [])
    assert terminal.screen()[:4] == [
        "sexton: cancelling; Ctrl-C again kills",
        "saved 1",
        "saved 2",
        "sexton: 0 of 3 jobs done, 3 cancelled",
    ]


def test_a_second_ctrl_c_kills_and_keeps_what_was_finished(terminal):
    script = 'trap "" TERM; echo out {#}; sleep {}'
    terminal.run(f"-j2 -k --grace 10m --shell '{script}' ::: 600 0 600")
    pids = sleepers(2)
    terminal.type(CTRL_C)
    terminal.expect("again kills")
    assert all(map(procs.alive, pids))
    terminal.type(CTRL_C)
    assert (terminal.status(), terminal.others()) == (130, [])
    assert terminal.screen()[1:5] == [
        *("out 1", "out 2", "out 3"),
        "sexton: 1 of 3 jobs done, 2 cancelled",
    ]


def test_ctrl_c_while_waiting_for_input(terminal):
    terminal.run("echo got {}")
    procs.until(lambda: procs.running("sexton.mains.early"))
    terminal.type("a\n")
    terminal.expect("got a")
    terminal.type(CTRL_C)
    assert (terminal.status(), terminal.others()) == (130, [])


@pytest.mark.parametrize("values", ["a", "a b"])
def test_nothing_is_stopped_in_the_background(terminal, values):
    terminal.type("stty tostop\n")
    script = "cat; sleep 0.2; echo out {}; false"
    terminal.run(f"--shell '{script}' ::: {values}", then="& wait $!; echo status=$?")
    assert terminal.status() == 1
    assert "out a" in terminal.screen()
    assert "\x1b" not in terminal.written()  # no bar over the prompt


def test_values_from_the_terminal_are_refused_in_the_background(terminal):
    terminal.type("stty tostop\n")
    terminal.run("echo {}", then="& wait $!; echo status=$?")
    assert terminal.status() == 2
    terminal.expect("sexton: stdin is a terminal")


def test_a_run_goes_on_after_ctrl_z_and_bg(terminal):
    terminal.run(f"-j2 --shell 'touch {{}}; {wait_for_file('go')}' ::: a b", then="")
    terminal.expect("0/2")
    terminal.type(CTRL_Z)
    terminal.expect("Stopped")
    Path("go").touch()
    terminal.type("stty tostop; bg; wait %1; echo status=$?\n")
    assert terminal.status() == 0


@pytest.mark.parametrize("values", ["a", "a b"])
def test_jobs_get_no_stdin_and_no_terminal(terminal, values):
    script = "readlink /proc/self/fd/0; cat; (: < /dev/tty) 2> /dev/null || echo no tty {}"
    terminal.run(f"-k --shell '{script}' ::: {values}")
    assert terminal.status() == 0
    assert terminal.screen()[:2] == ["/dev/null", "no tty a"]


def test_closing_the_terminal_leaves_nothing(terminal):
    script = 'trap "echo bye; touch saved{}; exit" TERM; setsid sleep 600 & wait'
    terminal.run(f"-j2 --range 1-3 --shell '{script}'")
    sleepers(2)
    terminal.hang_up()
    procs.until(lambda: not procs.below())
    assert sorted(os.listdir()) == ["saved1", "saved2"]
