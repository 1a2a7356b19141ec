"""What a job runs: a function call or a command."""

import re
from collections.abc import Sequence

from sexton.model.jobs import ArrayRecord, Context, File, Options, Outcome, Value, files_among


class Call(ArrayRecord, tag=1):
    function: Value
    arguments: Value
    reusable: bool = False  # the function holds no state, so a worker need not load it again
    shared: tuple[File, ...] = ()
    # The jobs that its arguments stand for. In a submit, -1 is the submit before this one.
    jobs: tuple[int, ...] = ()


# What a job that is `done` hands on: a call's result, or a command's stdouts and then its stderrs.
JobValues = tuple[Value, ...]


def values_of(outcome: Outcome) -> JobValues:
    if outcome.value is not None:
        return (outcome.value,)
    return (*outcome.output("stdout"), *outcome.output("stderr"))


# In a command's arguments, which can hold no NUL, it stands for the number that the node fills in.
SLOT_NUMBER = b"\0"


class Command(ArrayRecord, tag=2):
    argv: list[bytes]
    input: Value | None = None
    capture: bool = True  # or else it writes to the agent's own stdout and stderr


class Unsendable(ArrayRecord, tag=3):
    """Stands for a call that its client could not pickle, so that it fails as a job."""

    error: str


Task = Call | Command | Unsendable


def inputs(task: Task, context: Context | None, options: Options) -> list[File]:
    """The files that a node needs to run the task."""
    files = [file for _, file, _ in options.files] if options.files else []
    if type(task) is Call:
        if task.shared or type(task.function) is tuple or type(task.arguments) is tuple:
            files += files_among(task.function, task.arguments, *task.shared)
        if context:
            files += context.files()
    elif type(task) is Command:
        files += files_among(task.input)
    return files


_LAUNCHER = re.compile(rb"(?:^|[\s/;&|(\0])(mpirun|mpiexec)(?:\.\w+)?(?=[\s\0]|$)")


def launcher_in(argv: Sequence[bytes]) -> str | None:
    """The launcher of MPI that a command names, itself or in text for a shell."""
    text = b"\0".join(argv)
    found = _LAUNCHER.search(text) if b"mpi" in text else None
    return found and found[1].decode()
