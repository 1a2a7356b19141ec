"""A real terminal: a tmux server of the test's own, with a shell in it."""

import contextlib
import os
import shlex
import shutil
import subprocess
import tempfile

import pytest

from support import cli, procs

BASH = "bash --norc --noprofile +o history"


class Terminal:
    def __init__(self, directory):
        self._socket = f"{directory}/socket"

    def tmux(self, *words):
        argv = ["tmux", "-u", "-f", "/dev/null", "-S", self._socket, *map(str, words)]
        return subprocess.run(argv, check=True, capture_output=True, text=True).stdout

    def keys(self, *keys):
        self.tmux("send-keys", *keys)

    def type(self, line):
        self.keys("-l", line)

    def enter(self, line):
        self.type(f"{line}\r")

    def screen(self, *flags):
        return self.tmux("capture-pane", "-p", *flags)

    def ask(self, name):
        return self.tmux("display-message", "-p", f"#{{{name}}}").strip()

    def expect(self, *texts, without=None):
        def shown():
            screen = self.screen()
            return (
                all(map(screen.__contains__, texts)) and (without or "\0") not in screen and screen
            )

        try:
            return procs.until(shown)
        except AssertionError:
            pytest.fail(f"no {texts} on the screen:\n{self.screen()}")


@contextlib.contextmanager
def terminal(shell=BASH):
    """80 by 24, with `sexton` on the PATH."""
    for program in ("tmux", shell.split()[0]):
        if not shutil.which(program) and (program != "tmux" or os.environ.get("CI") != "true"):
            pytest.skip(f"{program} is not installed")
    with tempfile.TemporaryDirectory() as directory:
        with open(f"{directory}/sexton", "w") as file:
            file.write(f'#!/bin/sh\nexec {shlex.join(cli.COMMAND)} "$@"\n')
        os.chmod(file.name, 0o755)
        path = shlex.quote(f"{directory}:{os.environ['PATH']}")
        env = f"PATH={path} HOME={directory} TMPDIR={directory} LC_ALL=C.UTF-8 PS1='$ '"
        command = f"exec env -u NO_COLOR {env} {shell}"
        before = set(procs.below())
        made = Terminal(directory)
        made.tmux("new-session", "-d", "-x", 80, "-y", 24, command)
        own = set(procs.below()) - before
        own &= {int(made.ask("pid")), int(made.ask("pane_pid"))}
        try:
            yield made
        finally:
            made.tmux("kill-server")
            procs.until(lambda: not own & set(procs.below()))
