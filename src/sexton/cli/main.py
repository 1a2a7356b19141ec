"""The `sexton` command. Every error that is the user's to mend is one line, with no traceback."""

# ruff: noqa: E402
from sexton.cli import interrupts

interrupts.exit_at_once()

import gc
import importlib
import os
import re
import signal
import sys
import warnings
from typing import NoReturn

import click

from sexton.cli.output import status

# Where each command is defined. Only the one that is asked for is imported.
_MODULES = {
    "run": "run",
    "service": "up down agent",
    "submit": "submit",
    "workers": "workers worker resize",
    "pilots": "pilot",
    "listing": "status groups list",
    "history": "show logs events",
    "top": "top",
    "web": "web report",
    "jobs": "wait cancel kill signal retry forget",
    "nodes": "nodes drain undrain housekeeping audit",
}
_COMMANDS = {name: module for module, names in _MODULES.items() for name in names.split()}


def _examples(group: click.Group) -> str:
    """The first example of each of its commands."""
    found = (re.search(r"(?m)^ +(sexton .*)", each.help or "") for each in group.commands.values())
    return "\b\nExamples:\n" + "\n".join(f"  {each[1]}" for each in found if each)


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        interrupts.exit_at_once()
        try:
            module = importlib.import_module(f"sexton.cli.commands.{_COMMANDS[cmd_name]}")
        finally:
            interrupts.raise_again()
        command: click.Command = getattr(module, f"{cmd_name}_command")
        if isinstance(command, click.Group):
            command.epilog = _examples(command)
        if ctx.resilient_parsing:  # a shell asks for completions
            from sexton.cli import completion

            completion.install(command)
        return command


@click.group(cls=_LazyGroup, invoke_without_command=True)
@click.version_option(package_name="sexton", message="sexton %(version)s")
@click.pass_context
def _sexton(ctx: click.Context) -> None:
    """Run commands in parallel, and leave nothing behind.

    \b
    Examples:
      sexton run -- gzip {} ::: *.log
      sexton up && sexton submit -- make test && sexton top

    \b
    Completion in bash, and likewise in zsh and fish:
      eval "$(_SEXTON_COMPLETE=bash_source sexton)"
    """
    if ctx.invoked_subcommand is None:
        click.echo(ctx.get_help())


def main() -> NoReturn:
    if os.name != "posix":
        sys.exit("sexton needs Linux, macOS or a BSD. On Windows, run it in WSL")
    gc.set_threshold(50_000)  # imports make no garbage
    warnings.showwarning = lambda message, *_, **__: status.say(str(message))
    # Under `stty tostop` a write from the background would stop us, while our jobs ran on.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    # A new descriptor must not take the place of a closed stdout or stderr.
    for fd in (1, 2):
        try:
            os.fstat(fd)
        except OSError:
            null = os.open(os.devnull, os.O_WRONLY)
            if null != fd:
                os.dup2(null, fd)
                os.close(null)
    try:
        code = _sexton.main(prog_name="sexton", standalone_mode=False)
    except click.ClickException as error:
        status.say(error.format_message())
        code = status.BAD_INPUT
    except BrokenPipeError:
        os._exit(status.CLOSED_PIPE)
    except (click.Abort, KeyboardInterrupt):
        code = status.INTERRUPTED
    gc.freeze()  # or the exit would search all that was imported for cycles
    sys.exit(code or 0)


interrupts.raise_again()
