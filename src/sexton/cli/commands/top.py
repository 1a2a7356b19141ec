"""`sexton top`: the service at a glance, drawn anew every second.

A thread does the asking, so the keys work whatever has become of the controller.
"""

import os
import select
import signal
import sys
import termios
import threading
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import click

from sexton.cli import common
from sexton.cli.output import printer, status
from sexton.cli.output.words import JsonView
from sexton.client.blocking import BlockingClient
from sexton.client.transports.endpoint import Endpoint
from sexton.protocol import client as cp
from sexton.store.state_dir import StateError

_EVERY_S = 1.0
_SILENT_S = 3.0
_POLL_S = 0.1
# The other screen, no cursor, and no wrapping: terminals disagree on the width of some characters.
_ENTER, _LEAVE = b"\x1b[?1049h\x1b[?25l\x1b[?7l", b"\x1b[?7h\x1b[?25h\x1b[?1049l"


@click.command("top")
@common.service_flags
def top_command(state: Endpoint, as_json: bool) -> None:
    """Watch progress, nodes, running jobs and trouble. q quits.

    In a pipe, it prints one frame.

    \b
    Example:
      sexton top
    """
    if not as_json and _has_terminal():
        with common.plain_errors():
            _watch(state)
        return
    with common.records(state) as client:
        view = client.ask(cp.Overview())
        if as_json:
            common.print_json(view)
            return
        from sexton.cli.output import top_frame  # rich is slow to import

        lines = top_frame.frame(view, state.name, 80, None, plain=True)
        common.out("\n".join(line.plain.rstrip() for line in lines))


def _has_terminal() -> bool:
    try:
        return os.environ.get("TERM") != "dumb" and os.tcgetpgrp(1) == os.getpgrp()
    except OSError:
        return False


class _OverviewPoller(threading.Thread):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(daemon=True)
        self._endpoint = endpoint
        self._asked_at: float | None = None
        self._latest: JsonView | str = ""

    def run(self) -> None:
        client = None
        while True:
            was_connected, self._asked_at = client is not None, time.monotonic()
            try:
                client = client or BlockingClient(self._endpoint)
                self._latest = client.ask(cp.Overview(), once=True)
            except (StateError, OSError) as error:
                client = None
                if was_connected:
                    continue  # dialling again tells what has become of it
                self._latest = str(error)
            self._asked_at = None
            time.sleep(_EVERY_S)

    @property
    def latest(self) -> JsonView | str:
        """The overview, or why there is none."""
        asked_at = self._asked_at
        if asked_at and (silent_s := time.monotonic() - asked_at) > _SILENT_S:
            return f"the controller has not answered for {silent_s:.0f} s"
        return self._latest


@contextmanager
def _screen() -> Iterator[None]:
    modes = termios.tcgetattr(1)
    try:
        tty.setcbreak(1)
        printer.write(1, _ENTER)
        yield
    finally:
        with suppress(OSError, termios.error):  # the terminal may be gone
            printer.write(1, _LEAVE)
            termios.tcsetattr(1, termios.TCSADRAIN, modes)


def _watch(endpoint: Endpoint) -> None:
    signals: list[int] = []
    for signum in (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP, signal.SIGTSTP):
        if signal.getsignal(signum) != signal.SIG_IGN:
            signal.signal(signum, lambda number, _: signals.append(number))
    poller = _OverviewPoller(endpoint)
    poller.start()
    while True:
        with _screen():
            _draw_until_quit(poller, endpoint.name, signals)
        if not signals:
            return
        if (caught := signals.pop()) != signal.SIGTSTP:
            raise click.exceptions.Exit(status.OK if caught == signal.SIGINT else 128 + caught)
        os.kill(os.getpid(), signal.SIGSTOP)
        while not signals and not _has_terminal():
            time.sleep(_POLL_S)


def _draw_until_quit(poller: _OverviewPoller, path: str, signals: list[int]) -> None:
    from rich.console import Console

    from sexton.cli.output import top_frame

    keys = [0] if os.isatty(0) else []
    drawn: object = None
    while not signals:
        size, latest = os.get_terminal_size(1), poller.latest
        if drawn != (size, latest):
            drawn = size, latest
            width, height = size.columns or 80, size.lines or 24
            console = Console(force_terminal=True, width=width, height=height)
            plain = console.options.ascii_only
            with console.capture() as captured:
                for line in top_frame.frame(latest, path, width, height, plain=plain):
                    console.print(line, no_wrap=True, overflow="crop")
            rows = captured.get().splitlines()
            rows += [""] * (height - len(rows))
            text = "\x1b[H\x1b[K" + "\r\n\x1b[K".join(rows)
            printer.write(1, text.encode(sys.stdout.encoding, "replace"))
        if select.select(keys, [], [], _POLL_S)[0]:
            typed = os.read(0, 256)
            if not typed or b"q" in typed.lower():
                return
