"""What a shell offers for a flag's value. It follows from the value's name in `--help`."""

from collections.abc import Callable
from functools import partial

import click
from click.shell_completion import CompletionItem

from sexton import engines
from sexton.model.jobs import STATES

Completer = Callable[[str], list[CompletionItem]]


def _paths(kind: str, prefix: str) -> list[CompletionItem]:
    return [CompletionItem(prefix, type=kind)]


def _engines(prefix: str) -> list[CompletionItem]:
    return [CompletionItem(name) for name in engines.names() if name.startswith(prefix)]


def _states(prefix: str) -> list[CompletionItem]:
    before, comma, last = prefix.rpartition(",")
    return [CompletionItem(before + comma + name) for name in STATES if name.startswith(last)]


_COMPLETERS: dict[str, Completer] = {
    "DIR": partial(_paths, "dir"),
    "ENGINE": _engines,
    "STATE,...": _states,
    **dict.fromkeys(("FILE", "FILE.html", "PATH", "CMD", "--"), partial(_paths, "file")),
}


def install(command: click.Command) -> None:
    for param in command.params:
        if offer := _COMPLETERS.get((param.metavar or param.human_readable_name).split()[0]):
            param.shell_complete = lambda ctx, incomplete, offer=offer: offer(incomplete)  # type: ignore[method-assign,misc]
    if isinstance(command, click.Group):
        for each in command.commands.values():
            install(each)
