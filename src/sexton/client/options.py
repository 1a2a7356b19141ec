"""Checks a job's options, as users give them."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from msgspec import structs

from sexton.client.job import Job
from sexton.model import units
from sexton.model.jobs import UNIT, Options

MAX_WORKERS = 10_000
MAX_NAME = 200
MAX_KEY = 1000
MAX_AFTER = 100_000
MAX_RESOURCES = 100
# The options that decide whether any node can run a job.
NEEDS = frozenset({"cpus", "memory", "gpus", "resources", "node", "nodes"})
# Linux takes 128 KiB for one argument or variable, and by default 2 MiB for all together.
MAX_EXEC = 2 << 20


class Given(TypedDict, total=False):
    name: str | None
    cpus: float | str
    timeout: float | str | None
    grace: float | str
    retries: int
    env: Mapping[str, str | os.PathLike[str]] | None
    cwd: str | os.PathLike[str] | None
    reentrant: bool
    key: str | None
    memory: int | str | None
    gpus: float | str
    resources: Mapping[str, float | str] | None
    priority: int
    after: "Job[Any] | int | Iterable[Job[Any] | int] | None"
    node: str | None
    nodes: int
    files: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None
    fetch: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None


def short_name(text: str) -> str:
    text = units.printable(text[: MAX_NAME + 1])
    return text if len(text) <= MAX_NAME else text[: MAX_NAME - 3] + "..."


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


def resources(given: object) -> tuple[tuple[str, int], ...]:
    given = {} if given is None else given
    if not isinstance(given, Mapping):
        raise TypeError(f"resources is {given!r}, but must map names to amounts")
    if len(given) > MAX_RESOURCES:
        raise ValueError(f"resources has {len(given):,} names, but the limit is {MAX_RESOURCES}")
    for name in given:
        if units.label("a resource's name", name).lower() in ("cpus", "gpus", "memory", "nodes"):
            raise ValueError(f"{name!r} is no named resource; it has an option of its own")
    amounts = {name: units.amount(name, value, zero=True) for name, value in given.items()}
    return tuple(sorted((name, amount) for name, amount in amounts.items() if amount))


def _gpus(given: object) -> int:
    amount = units.amount("gpus", given, zero=True)
    if amount > UNIT and amount % UNIT:
        raise ValueError(f"gpus is {given!r}, but must be a part of one GPU or a whole number")
    return amount


def _key(given: object) -> str | None:
    if given is not None and not isinstance(given, str):
        raise TypeError(f"key is {short_name(repr(given))}, but must be text")
    if given is not None and not 0 < len(given) <= MAX_KEY:
        raise ValueError(f"key has {len(given):,} characters, but must have 1 to {MAX_KEY:,}")
    return given and given.encode(errors="backslashreplace").decode()


def _after(given: Any, origin: str) -> tuple[int, ...]:
    several = isinstance(given, Iterable) and not isinstance(given, str | bytes)
    ids = set()
    for each in given if several else () if given is None else [given]:
        if isinstance(each, Job) and each._origin != origin:
            raise ValueError(f"after has {each._title()}, which is of another pool")
        ids.add(
            each.id if isinstance(each, Job) else units.count("after", each, least=1, most=2**53)
        )
        if len(ids) > MAX_AFTER:
            raise ValueError(f"after has too many jobs; the limit is {MAX_AFTER:,}")
    return tuple(sorted(ids))


def paths(what: str, given: Any) -> tuple[bytes, ...]:
    single = isinstance(given, str | bytes | os.PathLike)
    if isinstance(given, Mapping) or not (single or given is None or isinstance(given, Iterable)):
        raise TypeError(
            f"{what} is {short_name(repr(given))}, but must be a path or a list of paths"
        )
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


def combine(base: Options, given: Mapping[str, Any], origin: str = "") -> Options:
    options = structs.replace(base)
    for key, value in given.items():
        if key == "name":
            options.name = None if value is None else short_name(str(value))
        elif key == "cpus":
            options.cpus = units.amount(key, value)
        elif key == "timeout":
            options.timeout_s = None if value is None else units.seconds(key, value, zero=False)
        elif key == "grace":
            options.grace_s = units.seconds(key, value)
        elif key == "retries":
            options.retries = units.count(key, value)
        elif key == "env":
            options.env = _env(base, {} if value is None else value)
        elif key == "cwd":
            options.cwd = None if value is None else os.path.abspath(os_text(key, value))
            check_size(key, [options.cwd or b""])
        elif key == "reentrant":
            if not isinstance(value, bool):
                raise TypeError(f"reentrant is {value!r}, but must be True or False")
            options.reentrant = value
        elif key == "key":
            options.key = _key(value)
        elif key == "memory":
            options.memory = 0 if value is None else units.size(key, value)
        elif key == "gpus":
            options.gpus = _gpus(value)
        elif key == "resources":
            options.resources = resources(value)
        elif key == "priority":
            options.priority = units.count(key, value, least=-units.MOST)
        elif key == "after":
            options.after = _after(value, origin)
        elif key == "node":
            options.node = None if value is None else units.label(key, value)
        elif key == "files":
            continue  # they are read at each submit; see `sending`
        elif key == "fetch":
            options.fetch = _fetch(value)
        elif key == "nodes":
            options.nodes = units.count(key, value, least=1, most=MAX_WORKERS)
        else:
            raise TypeError(f"{key!r} is no option; they are {', '.join(Given.__annotations__)}")
    if options.node and options.nodes > 1:
        raise ValueError(f"node names one node, but nodes is {options.nodes}")
    return options
