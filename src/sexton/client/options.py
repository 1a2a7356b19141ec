"""Checks the options of jobs, as users give them."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar

from msgspec import structs

from sexton.model import units
from sexton.model.jobs import UNIT, AfterGroup, Options
from sexton.model.tasks import launcher_in
from sexton.model.units import job_name, short_name

if TYPE_CHECKING:
    from sexton.client.job import Job

N = TypeVar("N", int, float)


MAX_WORKERS = 10_000
MAX_KEY = 1000
MAX_AFTER = 100_000
MAX_RESOURCES = 100
MAX_AFTER_GROUPS = 100
MAX_LADDER = 20
# The options that decide whether any node can run a job.
NEEDS = frozenset({"cpus", "memory", "gpus", "resources", "node", "nodes", "pin"})
OF_WORKERS = frozenset({"initializer", "initargs", "finalizer"})
# Linux takes 128 KiB for one argument or variable, and by default 2 MiB for all together.
MAX_EXEC = 2 << 20


class JobKeywords(TypedDict, total=False):
    name: str | None
    cpus: float | str
    timeout: float | str | Sequence[float | str] | None
    grace: float | str
    retries: int
    env: Mapping[str, str | os.PathLike[str]] | None
    cwd: str | os.PathLike[str] | None
    reentrant: bool
    key: str | None
    memory: int | str | Sequence[int | str] | None
    gpus: float | str
    resources: Mapping[str, float | str] | None
    priority: int
    after: "Job[Any] | int | str | Iterable[Job[Any] | int | str] | None"
    node: str | None
    nodes: int
    files: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None
    fetch: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None
    stdout: str | os.PathLike[str] | None
    stderr: str | os.PathLike[str] | None
    group: str | None
    after_any: "Job[Any] | int | str | Iterable[Job[Any] | int | str] | None"
    after_each: str | None
    max_running: int | None
    max_fails: int | None
    initializer: Callable[..., object] | None
    initargs: Iterable[Any]
    finalizer: Callable[[], object] | None
    keep_warm: bool
    cache: bool
    launch: Literal["each", "once"]
    mpi: bool
    pin: bool
    requeue_on: int | str | Iterable[int | str] | None


def needs_group(options: Options) -> bool:
    return bool(options.max_running or options.max_fails or options.after_each)


def function_name(function: object) -> str:
    while isinstance(function, partial):
        function = function.func
    name = getattr(function, "__name__", None)
    return short_name(name if isinstance(name, str) else type(function).__name__)


def os_text(what: str, value: Any) -> bytes:
    """An argument, a path or a variable, as the operating system takes it."""
    if not isinstance(value, str | bytes | os.PathLike):
        raise TypeError(f"{what} is {value!r}, but must be text or a path")
    encoded = os.fsencode(value)
    if b"\0" in encoded:
        raise ValueError(f"{what} is {short_name(repr(value))}, but cannot hold a NUL")
    return encoded


def check_size(what: str, texts: list[bytes]) -> None:
    if (size := sum(map(len, texts)) + len(texts)) > MAX_EXEC:
        raise ValueError(f"{what} takes {size:,} bytes, but the limit is {MAX_EXEC:,}")


def _env(base: Options, given: object) -> tuple[tuple[bytes, bytes], ...]:
    if not isinstance(given, Mapping):
        raise TypeError(f"env is {given!r}, but must map names to values")
    env = dict(base.env)
    for name, value in given.items():
        key = os_text("a name in env", name)
        if not key or b"=" in key:
            raise ValueError(f"a name in env is {name!r}, but cannot be empty or hold '='")
        env[key] = os_text(f"env[{name!r}]", value)
    check_size("env", [*env, *env.values()])
    return tuple(sorted(env.items()))


def argv_of(what: str, given: Any) -> list[bytes]:
    """A list is a program and its arguments, and text goes to /bin/sh."""
    if isinstance(given, str | bytes):
        from sexton.client import bashisms  # only text pays for importing it

        argv = [b"/bin/sh", b"-c", os_text(what, given)]
        bashisms.warn(what, os.fsdecode(argv[2]))
    else:
        words = [given] if isinstance(given, os.PathLike) else given
        argv = [os_text("an argument", word) for word in words]
    if not argv or not argv[0]:
        raise ValueError(f"{what} is empty, but needs at least a program")
    check_size(what, argv)
    return argv


def named_resources(
    given: object, what: str = "resources", *, keeps_zero: bool = False
) -> tuple[tuple[str, int], ...]:
    given = {} if given is None else given
    if not isinstance(given, Mapping):
        raise TypeError(f"{what} is {given!r}, but must map names to amounts")
    if len(given) > MAX_RESOURCES:
        raise ValueError(f"{what} has {len(given):,} names, but the limit is {MAX_RESOURCES}")
    for name in given:
        if units.label("a resource's name", name).lower() in ("cpus", "gpus", "memory", "nodes"):
            raise ValueError(f"{name!r} is no named resource; it has an option of its own")
    amounts = {name: units.amount(name, value, zero=True) for name, value in given.items()}
    return tuple(sorted((name, amount) for name, amount in amounts.items() if amount or keeps_zero))


def _gpus(given: object) -> int:
    amount = units.amount("gpus", given, zero=True)
    if amount > UNIT and amount % UNIT:
        raise ValueError(f"gpus is {given!r}, but must be a part of one GPU or a whole number")
    return amount


def _statuses(given: Any) -> tuple[int, ...]:
    """One, a list, or text with commas."""
    several = isinstance(given, Iterable) and not isinstance(given, str | bytes)
    listed = given if several else () if given is None else [given]
    parts = (part for each in listed for part in (each.split(",") if type(each) is str else [each]))
    return tuple(sorted({units.count("requeue_on", part, least=1, most=255) for part in parts}))


def check_command(options: Options, argv: Sequence[bytes]) -> str | None:
    """Returns a warning, if one is due."""
    if options.mpi:
        raise ValueError("mpi is for a function; give a command launch='once', and its own mpirun")
    if options.nodes > 1 and options.launch is None and (launcher := launcher_in(argv)):
        return (
            f"{launcher} starts anew on each of the job's {options.nodes} nodes; "
            "for one run on all of them, set launch to once"
        )
    return None


def _key(given: object) -> str | None:
    if given is not None and not isinstance(given, str):
        raise TypeError(f"key is {short_name(repr(given))}, but must be text")
    if given is not None and not 0 < len(given) <= MAX_KEY:
        raise ValueError(f"key has {len(given):,} characters, but must have 1 to {MAX_KEY:,}")
    return given and given.encode(errors="backslashreplace").decode()


def _ladder(what: str, given: Any, read: Callable[[str, object], N]) -> tuple[N, ...]:
    """One amount, or rising ones, as a list or with commas between them."""
    if isinstance(given, str) and "," in given:
        steps: Sequence[object] = given.split(",")
        if any(each.strip().isdigit() for each in given.split(",")[:-1]):
            raise ValueError(
                f"{what} is {given!r}, which may be one number or several steps; "
                "write a fraction with a point, or give each step its unit"
            )
    else:
        steps = given if isinstance(given, list | tuple) else () if given is None else (given,)
    if given is not None and not 0 < len(steps) <= MAX_LADDER:
        raise ValueError(f"{what} has {len(steps):,} steps, but must have 1 to {MAX_LADDER}")
    amounts = tuple(read(what, each) for each in steps)
    if any(lower >= higher for lower, higher in pairwise(amounts)):
        raise ValueError(f"{what} is {given!r}, but each step must be more than the one before")
    return amounts


def set_after(options: Options, what: str, given: Any, origin: str) -> None:
    """`what` is "after" or "after_any"."""
    from sexton.client.job import Job  # the command line does without futures

    several = isinstance(given, Iterable) and not isinstance(given, str | bytes)
    ids, must_be_done = set(), what == "after"
    groups = {each: None for each in options.after_groups if each.must_be_done != must_be_done}
    for each in given if several else () if given is None else [given]:
        is_job = isinstance(each, Job)
        if is_job and each._origin != origin:
            raise ValueError(f"{what} has {each._title()}, which is of another pool")
        if isinstance(each, str) and not units.is_id(each):
            groups[AfterGroup(units.group_name(what, each), 0, must_be_done)] = None
        else:
            ids.add(each.id if is_job else units.count(what, each, least=1, most=2**53))
        if len(ids) > MAX_AFTER:
            raise ValueError(
                f"{what} has too many jobs; the limit is {MAX_AFTER:,}, so name a group"
            )
        if len(groups) > MAX_AFTER_GROUPS:
            raise ValueError(f"{what} has too many groups; the limit is {MAX_AFTER_GROUPS}")
    setattr(options, what, tuple(sorted(ids)))
    options.after_groups = tuple(groups)


def largest(options: Options) -> Options:
    """As they are at the top of their ladder of memory."""
    return (
        structs.replace(options, memory=options.next_memory[-1]) if options.next_memory else options
    )


def paths(what: str, given: Any) -> tuple[bytes, ...]:
    single = isinstance(given, str | bytes | os.PathLike)
    if isinstance(given, Mapping) or not (single or given is None or isinstance(given, Iterable)):
        shown = short_name(repr(given))
        raise TypeError(f"{what} is {shown}, but must be a path or a list of paths")
    found = [os_text(f"a path in {what}", each) for each in ([given] if single else given or ())]
    if not all(found):
        raise ValueError(f"a path in {what} is empty")
    check_size(what, found)
    return tuple(found)


def _fetch(given: Any) -> tuple[bytes, ...]:
    patterns = paths("fetch", given)
    for pattern in patterns:
        if os.path.isabs(pattern) or b".." in pattern.split(b"/"):
            shown = os.fsdecode(pattern)
            raise ValueError(f"fetch has {shown!r}, which leads outside the scratch directory")
    return patterns


def _output_path(what: str, given: Any, cwd: bytes | None) -> bytes | None:
    """A relative one starts from the job's directory."""
    if given is None:
        return None
    if not (path := os_text(what, given)) or path.endswith(b"/"):
        raise ValueError(f"{what} is {os.fsdecode(path)!r}, but must name a file")
    check_size(what, [path])
    return os.path.abspath(os.path.join(cwd or b"", path))


def combine(base: Options, given: Mapping[str, Any], origin: str = "") -> Options:
    options = structs.replace(base)
    for key, value in given.items():
        if key == "name":
            options.name = None if value is None else job_name(str(value))
        elif key == "cpus":
            options.cpus = units.amount(key, value)
        elif key == "timeout":
            times = _ladder(key, value, partial(units.seconds, zero=False))
            options.timeout_s, options.next_timeout_s = times[0] if times else None, times[1:]
        elif key == "grace":
            options.grace_s = units.seconds(key, value)
        elif key == "retries":
            options.retries = units.count(key, value)
        elif key == "env":
            options.env = _env(base, {} if value is None else value)
        elif key == "cwd":
            options.cwd = None if value is None else os.path.abspath(os_text(key, value))
            check_size(key, [options.cwd or b""])
        elif key in ("reentrant", "keep_warm", "cache", "mpi", "pin"):
            if not isinstance(value, bool):
                raise TypeError(f"{key} is {value!r}, but must be True or False")
            setattr(options, key, value)
        elif key in OF_WORKERS:
            continue  # they are part of the jobs' context
        elif key == "key":
            options.key = _key(value)
        elif key == "memory":
            sizes = _ladder(key, value, units.size)
            options.memory, options.next_memory = sizes[0] if sizes else 0, sizes[1:]
        elif key == "gpus":
            options.gpus = _gpus(value)
        elif key == "resources":
            options.resources = named_resources(value)
        elif key == "priority":
            options.priority = units.count(key, value, least=-units.MOST)
        elif key in ("after", "after_any"):
            set_after(options, key, value, origin)
        elif key in ("group", "after_each"):
            setattr(options, key, None if value is None else units.group_name(key, value))
        elif key in ("max_running", "max_fails"):
            setattr(options, key, 0 if value is None else units.count(key, value, least=1))
        elif key == "node":
            options.node = None if value is None else units.label(key, value)
        elif key == "files":
            continue  # they are read at each submit; see `uploads`
        elif key == "fetch":
            options.fetch = _fetch(value)
        elif key in ("stdout", "stderr"):
            continue  # see below
        elif key == "launch":
            if value not in ("each", "once"):
                raise ValueError(f"launch is {value!r}, but must be 'each' or 'once'")
            options.launch = value
        elif key == "requeue_on":
            options.requeue_on = _statuses(value)
        elif key == "nodes":
            options.nodes = units.count(key, value, least=1, most=MAX_WORKERS)
        else:
            known = ", ".join(JobKeywords.__annotations__)
            raise TypeError(f"{key!r} is no option; they are {known}")
    for key in given.keys() & {"stdout", "stderr"}:
        setattr(options, key, _output_path(key, given[key], options.cwd))
    if options.node and options.nodes > 1:
        raise ValueError(f"node names one node, but nodes is {options.nodes}")
    if options.keep_warm and (options.nodes > 1 or options.fetch):
        raise ValueError("keep_warm is for calls on one node, without files or fetch")
    if options.mpi and (options.keep_warm or given.get("launch") == "each"):
        raise ValueError("mpi starts new ranks once for each call, so not with keep_warm or 'each'")
    return options


def check_lasting(options: Options, what: str) -> None:
    """For an actor or a stream, which has one process and one reader."""
    if options.nodes > 1:
        raise ValueError(f"{what} runs on one node, but nodes is {options.nodes}")
    if options.mpi:
        raise ValueError(f"{what} is one process, so it cannot have mpi")
    if what == "an actor" and options.cache:
        raise ValueError("an actor has no result to cache; give it a key to find it again")
    has_ladder = options.next_memory or options.next_timeout_s
    if what == "a stream" and (options.may_rerun or has_ladder or options.requeue_on):
        raise ValueError("a stream cannot run again, as its reader has had the first values")


def is_inline(given: bool | None) -> bool:
    if given is None:
        text = os.environ.get("SEXTON_INLINE", "")
        if text not in ("", "0", "1"):
            raise ValueError(f"SEXTON_INLINE is {text!r}, but must be 0 or 1")
        return text == "1"
    if not isinstance(given, bool):
        raise TypeError(f"inline is {given!r}, but must be True or False")
    return given
