"""The progress bar: one line at the foot of a terminal, erased while anything else is printed."""

import os
import time

from sexton.client.progress import render

__all__ = ["Bar", "render"]

_ERASE = b"\r\x1b[K"


class Bar:
    def __init__(self, began: float) -> None:
        self._began = began
        self._shown = False

    def draw(self, ended: int, failed: int, total: int | None) -> None:
        # A write from the background would garble the prompt.
        if os.tcgetpgrp(2) == os.getpgrp():
            width = os.get_terminal_size(2).columns or 80
            line = render(ended, failed, total, time.monotonic() - self._began, width)
            os.write(2, _ERASE + line.encode())
            self._shown = True

    def erase(self) -> None:
        if self._shown:
            self._shown = False
            os.write(2, _ERASE)
