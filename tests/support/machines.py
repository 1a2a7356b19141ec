"""A machine for clients: its own host name, pids, temporary folder and home, and one wire."""

import contextlib
import os
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

from support import cli, procs


class Machine:
    """Unless it `shares` the service's directory, it has only a copy of client.json."""

    def __init__(self, network, name, *, shares):
        state, host = network.service.state, network.host(name)
        self.home = state.parent / name / "home"  # nowhere else is there such a directory
        self.home.parent.mkdir()
        self.cwd = state.parent if shares else self.home
        self.python = sys.executable if shares else f"{self.home}/venv/bin/python"
        setup = f"""
            hostname {name}
            mount -t tmpfs tmpfs $TMPDIR
            mount -t tmpfs tmpfs {self.home.parent}
            mkdir -p {self.home}/venv/bin
            cd {self.home}
            ln -s {os.path.realpath(sys.executable)} venv/bin/python
            ln -s {sys.prefix}/lib {sys.prefix}/pyvenv.cfg venv"""
        if not shares:
            setup += f"; cp -p {state}/client.json .; mount -t tmpfs tmpfs {state}"
        own = ["unshare", "--uts", "--mount", "--pid", "--mount-proc", "--kill-child", "sh", "-ec"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = subprocess.Popen([*host.prefix, *own, f"{setup}; echo; read _"], **pipes)
        network.callback(holder.communicate, b"\n")
        assert holder.stdout.readline()
        (self._pid,) = procs.below(holder.pid)
        self.env = os.environ | ({} if shares else {"SEXTON_ACCESS": f"{self.home}/client.json"})

    def path(self, name):
        """As the test sees that file of the machine."""
        return Path(f"/proc/{self._pid}/root{self.cwd / name}")

    def _argv(self, words, cwd=None):
        enter = ["nsenter", f"--target={self._pid}", "--net", "--uts", "--mount", "--pid"]
        return [*enter, "env", f"--chdir={cwd or self.cwd}", self.python, *words]

    def sexton(self, line, cwd=None):
        argv = self._argv(["-m", "sexton", *shlex.split(line)], cwd)
        given = {"env": self.env, "stdin": subprocess.DEVNULL, "timeout": 60}
        return subprocess.run(argv, capture_output=True, text=True, **given)

    def ok(self, line, cwd=None):
        done = self.sexton(line, cwd)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def refusal(self, line):
        done = self.sexton(line)
        assert (done.returncode, done.stderr.count("\n"), done.stdout) == (2, 1, ""), done.stderr
        return done.stderr

    @contextlib.contextmanager
    def started(self, *words):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        given = {"env": self.env, "bufsize": 0, "preexec_fn": cli.reset_signals, **pipes}
        with subprocess.Popen(self._argv(words), **given) as process:
            try:
                yield process
            finally:
                for pid in procs.below(process.pid):
                    os.kill(pid, 9)

    def script(self, source):
        self.path("main.py").write_text(f"import sexton\n{textwrap.dedent(source)}")
        return self.started("main.py")

    def run(self, source):
        """Returns its stdout. It must succeed, and print nothing to stderr."""
        with self.script(source) as process:
            stdout, stderr = process.communicate(timeout=90)
        assert (process.returncode, stderr.decode()) == (0, "")
        return stdout.decode()
