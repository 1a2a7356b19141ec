"""What a shell offers for a flag's value. It follows from the value's name in `--help`."""

from collections.abc import Callable
from functools import partial

import click
from click.shell_completion import CompletionItem

from sexton import engines
from sexton.model.jobs import STATES

Offer = Callable[[str], list[CompletionItem]]


def _paths(kind: str, begun: str) -> list[CompletionItem]:
    return [CompletionItem(begun, type=kind)]


def _engines(begun: str) -> list[CompletionItem]:
    return [CompletionItem(name) for name in engines.names() if name.startswith(begun)]


def _states(begun: str) -> list[CompletionItem]:
    before, comma, last = begun.rpartition(",")
    return [CompletionItem(before + comma + name) for name in STATES if name.startswith(last)]


_OFFERS: dict[str, Offer] = {
    "DIR": partial(_paths, "dir"),
    "ENGINE": _engines,
    "STATE,...": _states,
    **dict.fromkeys(("FILE", "FILE.html", "PATH", "CMD", "--"), partial(_paths, "file")),
}


def equip(command: click.Command) -> None:
    for param in command.params:
        if offer := _OFFERS.get((param.metavar or param.human_readable_name).split()[0]):
            param.shell_complete = lambda ctx, incomplete, offer=offer: offer(incomplete)  # type: ignore[method-assign,misc]
    if isinstance(command, click.Group):
        for each in command.commands.values():
            equip(each)
