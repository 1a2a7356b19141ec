"""Checks a job's options, as users give them."""

import os
from collections.abc import Mapping
from typing import Any, TypedDict

from msgspec import structs

from sexton.model import units
from sexton.model.jobs import Options

MOST_WORKERS = 10_000
LONGEST_NAME = 200
# Linux takes 128 KiB for one argument or variable, and by default 2 MiB for all together.
LARGEST_EXEC = 2 << 20


class Given(TypedDict, total=False):
    name: str | None
    cpus: float | str
    timeout: float | str | None
    grace: float | str
    retries: int
    env: Mapping[str, str | os.PathLike[str]] | None
    cwd: str | os.PathLike[str] | None


def short_name(text: str) -> str:
    text = units.printable(text[: LONGEST_NAME + 1])
    return text if len(text) <= LONGEST_NAME else text[: LONGEST_NAME - 3] + "..."


def os_text(what: str, value: Any) -> bytes:
    """An argument, a path or a variable, as the operating system takes it."""
    if not isinstance(value, str | bytes | os.PathLike):
        raise TypeError(f"{what} is {value!r}, but must be text or a path")
    encoded = os.fsencode(value)
    if b"\0" in encoded:
        raise ValueError(f"{what} is {short_name(repr(value))}, but cannot hold a NUL")
    return encoded


def check_size(what: str, texts: list[bytes]) -> None:
    if (size := sum(map(len, texts)) + len(texts)) > LARGEST_EXEC:
        raise ValueError(f"{what} takes {size:,} bytes, but the limit is {LARGEST_EXEC:,}")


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


def combine(base: Options, given: Mapping[str, Any], cpus_offered: int) -> Options:
    options = structs.replace(base)
    for key, value in given.items():
        if key == "name":
            options.name = None if value is None else short_name(str(value))
        elif key == "cpus":
            options.cpus = units.amount(key, value)
            if options.cpus > cpus_offered:
                has = units.show_amount(cpus_offered)
                raise ValueError(f"cpus is {value}, but the pool has only {has}")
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
        else:
            raise TypeError(f"{key!r} is no option; they are {', '.join(Given.__annotations__)}")
    return options
