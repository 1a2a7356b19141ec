"""Turns the command line's commands into submits."""

import os
from _blake2 import blake2b
from collections import Counter
from collections.abc import Mapping
from typing import Any

import msgspec

from sexton.client import options
from sexton.client.context import Surroundings
from sexton.model.jobs import Command, Options
from sexton.model.requests import Submit


class Commands:
    def __init__(self, given: Mapping[str, Any], *, several: bool, resumable: bool) -> None:
        """Raises ValueError. A `resumable` command with no key is known by what and where."""
        self.options = options.combine(Options(), given)
        self.context = Surroundings().now()
        self.has_needs = not options.NEEDS.isdisjoint(given)
        self._several = several
        self._resumable = resumable
        self._seen: Counter[str] = Counter()

    def check_program(self, program: str | None) -> None:
        """Raises ValueError for what would fail every job on this machine."""
        cwd = self.options.cwd or self.context.cwd
        if not os.path.isdir(cwd):
            cause = "is not a directory" if os.path.exists(cwd) else "does not exist"
            raise ValueError(f"cwd is {os.fsdecode(cwd)!r}, which {cause}")
        if program is None:
            return
        path = (self.context.env | dict(self.options.env)).get(b"PATH", os.defpath.encode())
        folders = [b""] if "/" in program else path.split(b":")
        candidates = [os.path.join(cwd, folder, os.fsencode(program)) for folder in folders]
        files = list(filter(os.path.isfile, candidates))
        if not any(os.access(file, os.X_OK) for file in files):
            cause = "no such file" if "/" in program else "it is not on PATH"
            hint = "; for a shell command, add --shell" if " " in program else ""
            raise ValueError(
                f"cannot run {program!r}: {'it is not executable' if files else cause}{hint}"
            )

    def submit(self, argv: list[str], name: str, tag: str, *, capture: bool = True) -> Submit:
        """Raises ValueError for a command that is too long."""
        words = list(map(os.fsencode, argv))
        given = self.options
        name = given.name or options.short_name(name)
        options.check_size(name, words)
        if given.key is not None and self._several:
            text = tag.encode(errors="backslashreplace").decode()
            given = self._keyed(f"{given.key}/{text if len(text) <= 200 else _digest(text)}")
        elif given.key is None and self._resumable:
            given = self._keyed(_digest([words, given.cwd or self.context.cwd, given.env]))
        return Submit(Command(words, None, capture), given, name)

    def _keyed(self, key: str) -> Options:
        """An input that is given twice runs twice."""
        self._seen[key] += 1
        repeat = f"#{self._seen[key]}" if self._seen[key] > 1 else ""
        return msgspec.structs.replace(self.options, key=key + repeat)


def _digest(value: object) -> str:
    return blake2b(msgspec.msgpack.encode(value), digest_size=16).hexdigest()
