"""What a job is, and how it can end.

These structs travel and are stored as arrays, so a new field goes last and has a default. Text that
comes from the operating system is kept as bytes, as it need not be UTF-8.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

State = Literal["waiting", "queued", "running", "stopping", "stuck", "done", "failed", "cancelled"]
Reason = Literal[
    "exit", "signal", "exception", "timeout", "memory", "lost", "prolog", "dependency", "cancel",
    "kill", "preempted",
]  # fmt: skip
STATES: tuple[State, ...] = State.__args__  # type: ignore[attr-defined]
FINAL: frozenset[State] = frozenset({"done", "failed", "cancelled"})
CANCELLING: frozenset[Reason] = frozenset({"cancel", "kill", "preempted"})  # the others fail a job
OutputStream = Literal["stdout", "stderr"]

# Checked as a message is decoded: no name leads out of its directory, and SQLite takes any id.
FileName = Annotated[str, Meta(pattern=r"\A[0-9a-f][0-9a-f-]{0,80}\.[a-z]{1,12}\Z")]
Id = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Name = Annotated[str, Meta(pattern=r"\A\w[\w.@:+-]{0,99}\Z")]  # of a node or a resource
# The bytes themselves, or the name and size of a file in the directory of large values.
File = tuple[FileName, Id]
Value = bytes | File
SentFile = tuple[bytes, File, bool]  # its name in the scratch directory; whether it is executable
# Of one job, in each direction.
MAX_FILES = 10_000
MAX_FILES_BYTES = 4 << 30
MAX_RESULTS_BYTES = 64 << 10

MAX_RANGE = 1024  # the most calls in one range
Count = Annotated[int, Meta(ge=1, le=MAX_RANGE)]  # of the jobs that a record stands for

# Resources are counted in ten-thousandths, so that fractions add up exactly. Memory is in bytes.
UNIT = 10_000
DEFAULT_GRACE_S = 5.0


class ArrayRecord(Struct, array_like=True, omit_defaults=True, gc=False):
    """The base of all that crosses a connection."""


def files_among(*values: Value | None) -> list[File]:
    return [value for value in values if type(value) is tuple]


class Context(ArrayRecord):
    """The client's surroundings at a submit. Many jobs share one."""

    id: int  # a hash of the rest
    cwd: bytes
    env: dict[bytes, bytes]
    python: bytes
    flags: list[bytes]
    path: list[bytes]
    argv: list[bytes]
    initializer: Value | None = None  # a pickled (function, arguments, finalizer)
    max_tasks: int | None = None
    version: str = ""  # of Python, such as "3.12"
    pool: int = 0  # keeps one client's workers, and the modules that they imported, from another's
    preload: tuple[str, ...] = ()
    shared: tuple[File, ...] = ()  # what the initializer's arguments stand for
    code: File | None = None  # an archive of the client's own modules
    authkey: bytes = b""  # of multiprocessing, which the proxies of its managers need
    settings: Value | None = None  # of the client's process, pickled
    sources: Value | None = None  # of the script and its own modules, as the client has them
    imports_script: bool = False
    generation: int = 0  # rises when the client's code changes, or it restarts its workers
    private: bool = False  # the client stays for as long as its jobs do
    durable: bool = False  # later clients may read the results
    is_retry: bool = False  # so it runs the files as they are now, and not `sources`
    workers: int = 0  # a hash of the fields that a worker cannot change once it has started
    umask: int | None = None
    limits: tuple[tuple[str, int], ...] = ()  # soft ones, by name, such as "NOFILE"; -1 is none
    host: str = ""  # of a client that is not on the controller's machine
    cwd_inode: int = 0  # if that one shares the state directory, and so may share `cwd`

    def files(self) -> list[File]:
        return files_among(self.initializer, self.code, self.settings, self.sources, *self.shared)


class AfterGroup(Struct, array_like=True, gc=False, frozen=True):
    """Makes a job wait for the first `size` inputs of a group. Later ones may depend on it."""

    group: Name
    size: Id = 0  # with 0, the controller fills in the group's present size
    must_be_done: bool = True  # or else they may end in any way


class Options(ArrayRecord):
    name: str | None = None
    cpus: Annotated[int, Meta(gt=0)] = UNIT
    timeout_s: float | None = None
    grace_s: float = DEFAULT_GRACE_S
    retries: int = 0
    env: tuple[tuple[bytes, bytes], ...] = ()
    cwd: bytes | None = None
    reentrant: bool = False
    key: str | None = None
    memory: Id = 0
    gpus: Id = 0  # a part of one device, or whole ones
    resources: tuple[tuple[Name, Id], ...] = ()
    priority: int = 0
    after: tuple[Id, ...] = ()
    node: str | None = None
    nodes: Annotated[int, Meta(gt=0)] = 1
    files: tuple[SentFile, ...] = ()
    fetch: tuple[bytes, ...] = ()
    parent: Id = 0  # the attempt that submitted it
    group: Name | None = None
    stdout: bytes | None = None  # an absolute path on its node
    stderr: bytes | None = None
    after_any: tuple[Id, ...] = ()
    after_groups: tuple[AfterGroup, ...] = ()
    after_each: Name | None = None  # the controller turns it into an id in `after`
    max_running: Id = 0  # these two become its group's
    max_fails: Id = 0
    # The rest of each ladder: what it gets next if it passes `memory` or `timeout_s`.
    next_memory: tuple[Id, ...] = ()
    next_timeout_s: tuple[float, ...] = ()
    keep_warm: bool = False
    is_actor: bool = False  # its call makes an object, and it lasts until it is ended
    actor: Id = 0  # of a method call: the job of its actor
    ends_actor: bool = False  # this call comes after all others, and is the actor's last
    cache: bool = False  # its key is a digest of the task
    launch: Literal["each", "once"] | None = None  # None acts as "each"
    mpi: bool = False  # its function runs in one MPI rank for each CPU
    pin: bool = False
    requeue_on: tuple[int, ...] = ()  # exit statuses
    planned: Id = 0  # becomes its group's

    @property
    def starts_once(self) -> bool:
        """Its first node runs the task, and the others only what that launches."""
        return self.launch == "once" or self.mpi

    @property
    def may_rerun(self) -> bool:
        return self.reentrant or self.retries > 0

    def output_paths(self) -> set[bytes]:
        """The files that no other job may write at the same time."""
        paths = (path for path in (self.stdout, self.stderr) if path)
        return {path for path in paths if not path.startswith(b"/dev/") or b"/shm/" in path}


class Outcome(ArrayRecord):
    """How one attempt ended, as its node saw it."""

    wall_s: float = 0.0
    value: Value | None = None  # a pickled result, or with the reason `exception`, an exception
    cpu_s: float = 0.0
    peak_bytes: int = 0
    reason: Reason | None = None  # None is success
    returncode: int | None = None  # as in subprocess
    stdout: Value = b""
    stderr: Value = b""
    leftovers: int = 0
    error: str = ""
    broken: bool = False  # no worker can start for this context
    ranks: "tuple[Outcome, ...]" = ()  # of a job on several nodes; they hold its output
    fetched: File | None = None  # an archive, until the controller has unpacked it
    stack: str = ""  # of a worker that crashed or timed out, as faulthandler writes it
    notes: bytes = b""  # for whoever reads the result; see script/copies.py
    is_unpicklable: bool = False  # `error` says what could not be pickled
    results: bytes = b""  # what it left in SEXTON_RESULT, up to one byte past the limit
    results_error: str = ""  # why that file could not be read
    # Of a range whose calls have all returned: the result and the wall time of each. `wall_s` and
    # `cpu_s` are then means.
    values: list[bytes] | None = None
    walls_s: list[float] | None = None

    @property
    def cpu_share(self) -> float:
        """CPU time for each second of wall time."""
        return self.wall_s and self.cpu_s / self.wall_s

    def part(self, start: int, stop: int) -> "Outcome":
        """For some of a range's calls. Each has a share of the CPU time, by its wall time."""
        if self.values is None or self.walls_s is None:
            return self
        values, walls_s = self.values[start:stop], self.walls_s[start:stop]
        wall_s = sum(walls_s) / len(walls_s)
        cpu_s = wall_s * self.cpu_share
        if stop - start == 1:
            return Outcome(wall_s, values[0], cpu_s, self.peak_bytes, self.reason)
        return structs.replace(self, wall_s=wall_s, cpu_s=cpu_s, values=values, walls_s=walls_s)

    def files(self) -> list[File]:
        own = files_among(self.value, self.stdout, self.stderr, self.fetched)
        return own + [file for rank in self.ranks for file in rank.files()] if self.ranks else own

    def output(self, stream: OutputStream) -> list[Value]:
        return [getattr(each, stream) for each in self.ranks or (self,)]


class Final(ArrayRecord, tag=12):
    job: int
    state: State
    reason: Reason | None
    attempts: int
    outcome: Outcome
    node: str | None = None
    count: Count = 1

    def of_job(self, job: int) -> "Final":
        """For one job of a range."""
        outcome = self.outcome.part(job - self.job, job - self.job + 1)
        return Final(job, self.state, self.reason, self.attempts, outcome, self.node)
