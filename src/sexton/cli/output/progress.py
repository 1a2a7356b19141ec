"""The progress bar: one line at the foot of a terminal, erased while anything else is printed."""

import os
import time
from datetime import timedelta

from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

_ERASE = b"\r\x1b[K"


def render(ended: int, failed: int, total: int | None, elapsed_s: float, width: int) -> str:
    rate = ended / elapsed_s if elapsed_s > 0 else 0
    text = Text(f"{ended:,}" if total is None else f"{ended:,}/{total:,}", no_wrap=True)
    if failed:
        text.append(f"  {failed:,} failed", "red")
    text.append(f"  {rate:,.1f}/s" if rate >= 0.1 else f"  {rate * 3600:,.0f}/h")
    if total is not None and rate and total - ended < rate * 1e9:
        text.append(f"  {timedelta(seconds=round((total - ended) / rate))} left")
    else:
        text.append(f"  {timedelta(seconds=int(elapsed_s))} so far")
    row = Table.grid(padding=(0, 1))
    room = min(40, width - len(text) - 2)
    share = ended / total if total else 0
    row.add_row(*([ProgressBar(1, share, room)] if total and room >= 5 else []), text)
    console = Console(force_terminal=True, width=width - 1)
    with console.capture() as captured:
        console.print(row)
    return captured.get().partition("\n")[0]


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
