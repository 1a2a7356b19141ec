"""What a job runs: a function call or a command. A range of calls stands for several jobs."""

import re
from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta

from sexton.model.jobs import (
    MAX_RANGE,
    ArrayRecord,
    Context,
    File,
    Options,
    Outcome,
    Value,
    files_among,
)

# A call whose arguments take more than this is in no range.
MAX_RANGE_ARGUMENT_BYTES = 2048
# The clock of a call in a range starts up to 40 ms late, which would matter for a shorter timeout.
_MIN_RANGE_TIMEOUT_S = 1.0


class Call(ArrayRecord, tag=1):
    function: Value
    arguments: Value
    reusable: bool = False  # the function holds no state, so a worker need not load it again
    shared: tuple[File, ...] = ()
    # The jobs that its arguments stand for. In a submit, -1 is the submit before this one.
    jobs: tuple[int, ...] = ()


class CallRange(ArrayRecord, tag=4):
    """Calls that differ only in their arguments. They are jobs with consecutive ids.

    It means the same as those calls, so whoever holds one may split it without telling anybody.
    """

    function: Value
    arguments: Annotated[list[bytes], Meta(min_length=2, max_length=MAX_RANGE)]
    reusable: bool = False
    shared: tuple[File, ...] = ()
    params: list[bytes] = []  # noqa: RUF012 (msgspec copies it) of each call, or of none
    serial_step: int = 0  # 1 if each call was a submit of its own

    def part(self, start: int, stop: int) -> "Call | CallRange":
        if stop - start == 1:
            return Call(self.function, self.arguments[start], self.reusable, self.shared)
        arguments, params = self.arguments[start:stop], self.params[start:stop]
        return CallRange(
            self.function, arguments, self.reusable, self.shared, params, self.serial_step
        )

    def params_at(self, index: int) -> bytes:
        return self.params[index] if self.params else b""


def may_form_range(options: Options, context: Context) -> bool:
    """Whether calls with these need nothing between them but a worker's own checks."""
    return not (
        options.key is not None or options.after or options.after_any or options.after_groups
        or options.after_each or options.parent or options.actor or options.is_actor
        or options.keep_warm or options.gpus or options.memory or options.pin or options.mpi
        or options.nodes > 1 or options.launch or options.cwd or options.files or options.fetch
        or options.stdout or options.stderr or options.max_running or options.max_fails
        or (options.timeout_s is not None and options.timeout_s < _MIN_RANGE_TIMEOUT_S)
        or context.max_tasks
    )  # fmt: skip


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


Task = Call | Command | Unsendable | CallRange


def count_of(task: Task) -> int:
    """For how many jobs it stands."""
    return len(task.arguments) if type(task) is CallRange else 1


def serials_of(task: Task) -> int:
    """For how many submits it stands."""
    return 1 + (len(task.arguments) - 1) * task.serial_step if type(task) is CallRange else 1


def kind_of(task: Task) -> type:
    return Call if type(task) is CallRange else type(task)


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
    elif type(task) is CallRange:
        files += inputs(task.part(0, 1), context, options)
    return files


_LAUNCHER = re.compile(rb"(?:^|[\s/;&|(\0])(mpirun|mpiexec)(?:\.\w+)?(?=[\s\0]|$)")


def launcher_in(argv: Sequence[bytes]) -> str | None:
    """The launcher of MPI that a command names, itself or in text for a shell."""
    text = b"\0".join(argv)
    found = _LAUNCHER.search(text) if b"mpi" in text else None
    return found and found[1].decode()
