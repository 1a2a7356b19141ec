"""A line that says how far some work has come, for `map` and for the command line."""

from datetime import timedelta
from typing import NamedTuple


class Counts(NamedTuple):
    ended: int
    failed: int
    total: int | None
    elapsed_s: float


def _pieces(counts: Counts, is_final: bool) -> tuple[str, str, str]:
    """The count, the failures and the pace."""
    ended, failed, total, elapsed_s = counts
    rate = ended / elapsed_s if elapsed_s > 0 else 0
    pace = f"  {rate:,.1f}/s" if rate >= 0.1 else f"  {rate * 3600:,.0f}/h"
    elapsed = timedelta(seconds=int(elapsed_s))
    if is_final:
        pace += f"  in {elapsed}" if ended == total else f"  stopped after {elapsed}"
    elif total is not None and rate and 0 <= total - ended < rate * 1e9:
        pace += f"  {timedelta(seconds=round((total - ended) / rate))} left"
    else:
        pace += f"  {elapsed} so far"
    count = f"{ended:,}" if total is None else f"{ended:,}/{total:,}"
    return count, f"  {failed:,} failed" * bool(failed), pace


def text(counts: Counts, *, is_final: bool = False) -> str:
    return "".join(_pieces(counts, is_final))


def render(
    ended: int,
    failed: int,
    total: int | None,
    elapsed_s: float,
    width: int,
    *,
    is_final: bool = False,
) -> str:
    """With a bar and colours, for a terminal."""
    from rich.console import Console  # rich is slow to import
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    count, failures, pace = _pieces(Counts(ended, failed, total, elapsed_s), is_final)
    words = Text.assemble(count, (failures, "red"), pace, no_wrap=True)
    row = Table.grid(padding=(0, 1))
    room = min(40, width - len(words) - 2)
    share = ended / total if total else 0
    row.add_row(*([ProgressBar(1, share, room)] if total and room >= 5 else []), words)
    console = Console(force_terminal=True, width=width - 1)
    with console.capture() as captured:
        console.print(row)
    return captured.get().partition("\n")[0]
