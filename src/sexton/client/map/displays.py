"""Where a map's progress is shown: in a terminal, in a notebook, or as plain lines."""

import os
import sys
import threading
from contextlib import suppress
from html import escape
from typing import Any, Protocol

from sexton.client import progress
from sexton.client.progress import Counts
from sexton.model.units import printable
from sexton.worker import current

_LINE_EVERY_S = 30.0
_NOTEBOOK_EVERY_S = 0.25
_SAVE_CURSOR, _RESTORE_CURSOR = "\x1b7", "\x1b8"
_SCROLL_ALL = f"{_SAVE_CURSOR}\x1b[r{_RESTORE_CURSOR}"
_ERASE_BELOW = "\x1b[J"
_DOWN = "\x1bD"  # at the last row it scrolls, and unlike a newline it keeps the column


class Display(Protocol):
    def show(self, counts: Counts) -> None: ...
    def close(self, counts: Counts) -> None: ...


def choose(name: str) -> Display:
    name = printable(name)
    ipython = sys.modules.get("IPython")
    if ipython and getattr(ipython.get_ipython(), "kernel", None):
        return _Notebook(name)
    with suppress(AttributeError, OSError, ValueError):
        # A worker may share its client's terminal, but is in another session.
        is_worker = current.running and current.running.agent_socket
        if sys.stderr.isatty() and os.environ.get("TERM") != "dumb" and not is_worker:
            return _Terminal(sys.stderr.fileno())
    return _Lines(name)


class _Lines:
    def __init__(self, name: str) -> None:
        self._name = name
        self._shown_at_s = 0.0

    def show(self, counts: Counts) -> None:
        if counts.elapsed_s - self._shown_at_s >= _LINE_EVERY_S:
            self._shown_at_s = counts.elapsed_s
            self._print(progress.text(counts))

    def close(self, counts: Counts) -> None:
        self._print(progress.text(counts, is_final=True))

    def _print(self, text: str) -> None:
        if sys.stderr:
            print(f"{self._name}: {text}\n", end="", file=sys.stderr, flush=True)


class _Notebook:
    def __init__(self, name: str) -> None:
        self._name = name
        self._handle: Any = None
        self._shown_at_s = 0.0

    def show(self, counts: Counts) -> None:
        if not self._handle or counts.elapsed_s - self._shown_at_s >= _NOTEBOOK_EVERY_S:
            self._shown_at_s = counts.elapsed_s
            self._display(counts, progress.text(counts))

    def close(self, counts: Counts) -> None:
        self._display(counts, progress.text(counts, is_final=True))

    def _display(self, counts: Counts, text: str) -> None:
        bar = f'<progress value="{counts.ended}" max="{counts.total}"></progress> '
        shown = {
            "text/plain": f"{self._name}: {text}",
            "text/html": f"<code>{escape(self._name)}</code> {bar * bool(counts.total)}{text}",
        }
        if self._handle:
            self._handle.update(shown, raw=True)
        else:
            display = sys.modules["IPython.display"].display
            self._handle = display(shown, raw=True, display_id=True)


# The bars that are shown, from the top. Maps that run at once share the foot of the terminal.
_bars: dict["_Terminal", Counts] = {}
_drawing = threading.RLock()
os.register_at_fork(after_in_child=_bars.clear)


class _Terminal:
    """Keeps the last rows out of the region that scrolls.

    Workers write straight to the terminal, so a bar cannot be erased before each thing they print.
    Each drawing is one write, and puts the cursor back.
    """

    _layout: tuple[int, int, int] | None = None  # columns, rows and bars, as last drawn

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def show(self, counts: Counts) -> None:
        with _drawing:
            _bars[self] = counts
            if self._is_in_foreground():
                self._write(self._foot())

    def close(self, counts: Counts) -> None:
        """A map that got to its end leaves a line. Any other leaves nothing."""
        with _drawing:
            _bars.pop(self, None)
            if not self._is_in_foreground():
                return
            text = self._foot()
            if counts.ended == counts.total:
                columns = self._size()[0]
                # The spaces wrap to a new line only if something is already on this one.
                line = progress.render(*counts, columns, is_final=True)
                text += f"{' ' * columns}\r\x1b[K{line}\r\n"
            self._write(text)

    def _is_in_foreground(self) -> bool:
        """A write from the background would garble the prompt."""
        try:
            return os.tcgetpgrp(self._fd) == os.getpgrp()
        except OSError:  # it is not this process's controlling terminal
            return True

    def _size(self) -> tuple[int, int]:
        columns, rows = os.get_terminal_size(self._fd)
        return columns or 80, rows or 24

    def _foot(self) -> str:
        columns, rows = self._size()
        shown = list(_bars.values())[: rows // 3]
        layout, last = (columns, rows, len(shown)), _Terminal._layout
        _Terminal._layout = layout if shown else None
        text = _SCROLL_ALL + _ERASE_BELOW * (last not in (None, layout))
        if not shown:
            return text
        top = rows - len(shown)
        text += f"{_DOWN * len(shown)}\x1b[{len(shown)}A{_SAVE_CURSOR}\x1b[1;{top}r"
        for row, counts in enumerate(shown, top + 1):
            text += f"\x1b[{row};1H\x1b[m{progress.render(*counts, columns)}\x1b[K"
        return text + _RESTORE_CURSOR

    def _write(self, text: str) -> None:
        os.write(self._fd, text.encode())
