"""What is known about a process, on any platform."""

from typing import NamedTuple

# The start time of a process that the table hides. Only its parent's list of children shows it.
HIDDEN = -1


class Process(NamedTuple):
    """Names one process for as long as the machine is up."""

    pid: int
    start: int  # in the platform's own unit; only compared


class ProcessEntry(NamedTuple):
    """A row of the process table."""

    process: Process
    parent: int
    group: int
    dead: bool  # a zombie: it runs no more, but its parent has not reaped it
