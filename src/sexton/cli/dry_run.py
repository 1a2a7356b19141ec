"""`--dry-run`: prints each command as a line that a shell would run to the same effect."""

import os

from sexton.cli.inputs import Plan
from sexton.cli.output import printer, status
from sexton.client.commands import SubmitMaker
from sexton.model.units import printable


def print_commands(plan: Plan, maker: SubmitMaker) -> None:
    """Raises InputError."""
    try:
        maker.check_program(plan.program)
    except ValueError as error:  # the real run may be on another machine
        status.say(str(error))
    on_terminal = os.isatty(1)
    for item in plan.items:
        line = item.quoted()
        try:
            printer.write(1, os.fsencode(printable(line) if on_terminal else line) + b"\n")
        except BrokenPipeError:
            os._exit(status.CLOSED_PIPE)
