"""What a job is, and how it can end.

These structs travel as arrays, so a new field goes last and has a default. Text that comes from the
operating system is kept as bytes, as it need not be UTF-8.
"""

from typing import Literal

from msgspec import Struct

State = Literal["waiting", "queued", "running", "stopping", "stuck", "done", "failed", "cancelled"]
Reason = Literal["exit", "signal", "exception", "timeout", "lost", "cancel", "kill"]
FINAL: frozenset[State] = frozenset({"done", "failed", "cancelled"})

# The bytes themselves, or the name and size of a file in the directory of large values.
Value = bytes | tuple[str, int]

# Resources are counted in ten-thousandths, so that fractions add up exactly.
UNIT = 10_000
DEFAULT_GRACE_S = 5.0


class Data(Struct, array_like=True, omit_defaults=True, gc=False):
    """The base of all that crosses a connection."""


class Context(Data):
    """The client's surroundings at a submit. Many jobs share one."""

    id: int  # a hash of the rest
    cwd: bytes
    env: dict[bytes, bytes]
    python: bytes
    flags: list[bytes]
    path: list[bytes]
    argv: list[bytes]
    initializer: Value | None = None  # a pickled (function, arguments)
    max_tasks: int | None = None


class Options(Data):
    name: str | None = None
    cpus: int = UNIT
    timeout_s: float | None = None
    grace_s: float = DEFAULT_GRACE_S
    retries: int = 0
    env: tuple[tuple[bytes, bytes], ...] = ()
    cwd: bytes | None = None


class Call(Data, tag=1):
    function: Value
    arguments: Value
    reusable: bool = False  # the function holds no state, so a worker need not load it again


class Command(Data, tag=2):
    argv: list[bytes]
    input: Value | None = None
    capture: bool = True  # or else it writes to the agent's own stdout and stderr


class Unsendable(Data, tag=3):
    """Stands for a call that its client could not pickle, so that it fails as a job."""

    error: str


Task = Call | Command | Unsendable


class Outcome(Data):
    """How one attempt ended, as its node saw it."""

    wall_s: float = 0.0
    value: Value | None = None  # a pickled result, or with the reason `exception`, an exception
    reason: Reason | None = None  # None is success
    returncode: int | None = None  # as in subprocess
    stdout: Value = b""
    stderr: Value = b""
    leftovers: int = 0
    error: str = ""
    broken: bool = False  # no worker can start for this context

    def files(self) -> list[str]:
        values = (self.value, self.stdout, self.stderr)
        return [value[0] for value in values if isinstance(value, tuple)]
