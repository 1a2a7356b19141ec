"""Turns the command line's commands into submits."""

import os
import re
from _blake2 import blake2b
from collections import Counter
from collections.abc import Mapping
from typing import Any, Protocol

import msgspec

from sexton.client import options
from sexton.client.serialize.context import ContextCache
from sexton.client.uploads import Uploader
from sexton.contain.command import find_program
from sexton.model.groups import encode_params
from sexton.model.jobs import Options
from sexton.model.tasks import SLOT_NUMBER, Command
from sexton.model.units import job_name
from sexton.protocol.client import Submit

_OF_A_SHELL = (".", "cd", "command", "eval", "exec", "exit", "export", "for", "if", "set", "while")
_OF_BASH = ("[[", "declare", "let", "pushd", "source", "time")
_SLOT = SLOT_NUMBER.decode()


class CommandInput(Protocol):
    """A command with its placeholders filled in for one input."""

    @property
    def argv(self) -> list[str]: ...

    @property
    def name(self) -> str: ...

    @property
    def tag(self) -> str: ...

    def expand(self, word: str) -> list[str]: ...

    def params(self) -> dict[str, str]: ...

    def place(self, word: str) -> str: ...


class SubmitMaker:
    def __init__(
        self,
        given: Mapping[str, Any],
        per_input: Mapping[str, Any],
        *,
        several: bool,
        resumable: bool,
    ) -> None:
        """`per_input` are the options that hold placeholders. Raises ValueError.

        A `resumable` command with no key is known by what and where.
        """
        self.options = options.combine(Options(), given)
        self.per_input = dict(per_input)
        self.context = ContextCache().now()
        self.has_needs = not options.NEEDS.isdisjoint(given)
        self.is_keyed = resumable or self.options.key is not None
        self._env = self.per_input.pop("env", {})
        options.combine(self.options, {"env": self._env})
        self._files = options.paths("--send", given.get("files"))
        self.is_plain = not (self.is_keyed or self._files or self.options.fetch)
        self._several = several
        self._resumable = resumable
        self._seen: Counter[str] = Counter()

    def options_of(self, item: CommandInput) -> Options:
        """Raises ValueError, which says where the bad value is."""
        own = self.options
        for name, word in self.per_input.items():  # `cwd` comes before the paths that need it
            text = " ".join(item.expand(word))
            try:
                if name in ("memory", "timeout") and "," not in word and re.search(r"\d,\d", text):
                    raise ValueError(f"{name} is {text!r}; write a decimal point, and no comma")
                if name == "cwd" and not text:
                    raise ValueError("cwd is empty")
                own = options.combine(own, {name: text.replace(_SLOT, "{%}")})
            except ValueError as error:
                raise ValueError(f"{item.place(word)}: {error}") from None
        if self._env:
            env = {k: " ".join(item.expand(word)) for k, word in self._env.items()}
            added = {os.fsencode(name): os.fsencode(text) for name, text in env.items()}
            own = msgspec.structs.replace(own, env=tuple(sorted((dict(own.env) | added).items())))
            options.check_size("env", [part for pair in own.env for part in pair])
        return own

    def check_program(self, program: str | None) -> None:
        """Raises ValueError for what would fail every job on this machine."""
        if "cwd" in self.per_input and (self._files or "/" in (program or "")):
            return
        cwd = self.options.cwd or self.context.cwd
        if not os.path.isdir(cwd):
            cause = "is not a directory" if os.path.exists(cwd) else "does not exist"
            raise ValueError(f"cwd is {os.fsdecode(cwd)!r}, which {cause}")
        for path in self._files:
            if b"{" not in path and not os.path.exists(os.path.join(cwd, path)):
                raise ValueError(f"cannot send {os.fsdecode(path)!r}: there is no such file")
        if program is None or "PATH" in self._env or (self._files and "/" in program):
            return
        env, name = self.context.env | dict(self.options.env), os.fsencode(program)
        file = find_program(name, env.get(b"PATH", os.defpath.encode()), cwd)
        if file and os.access(file, os.X_OK):
            return
        cause = "no such file" if "/" in program else "it is not on PATH"
        cause = "it is not executable" if file else cause
        hint = ""
        if b"BASH_FUNC_%s%%%%" % name in env:
            hint = "; to run bash's exported function, add --bash"
        elif program in _OF_BASH:
            hint = "; for a command of bash, add --bash"
        elif program in _OF_A_SHELL or not set(program).isdisjoint(" =;|<>($"):
            hint = "; for a shell command, add --shell"
        raise ValueError(f"cannot run {program!r}: {cause}{hint}")

    def make(
        self, item: CommandInput, uploader: Uploader, capture: bool = True
    ) -> tuple[Submit, object]:
        """Also returns what keeps its files. Raises ValueError or OSError."""
        words, name, tag = list(map(os.fsencode, item.argv)), item.name, item.tag
        given = self.options_of(item)
        name = given.name or job_name(name)
        options.check_size(name, words)
        if given.key is not None and self._several:
            text = tag.encode(errors="backslashreplace").decode()
            given = self._keyed(given, f"{given.key}/{text if len(text) <= 200 else _digest(text)}")
        elif given.key is None and self._resumable:
            given = self._keyed(given, _digest([words, given.cwd or self.context.cwd, given.env]))
        held = None
        if given.fetch:
            given = options.combine(given, {"fetch": _expanded(item, given.fetch)})
        if self._files:
            paths = options.paths("--send", _expanded(item, self._files))
            files, held = uploader.gather(paths, given.cwd or self.context.cwd)
            given = msgspec.structs.replace(given, files=files)
        return Submit(
            Command(words, None, capture), given, name, (), encode_params(item.params())
        ), held

    def _keyed(self, given: Options, key: str) -> Options:
        """An input that is given twice runs twice."""
        self._seen[key] += 1
        repeat = f"#{self._seen[key]}" if self._seen[key] > 1 else ""
        return msgspec.structs.replace(given, key=key + repeat)


def _expanded(item: CommandInput, words: tuple[bytes, ...]) -> list[str]:
    return [each for word in words for each in item.expand(os.fsdecode(word))]


def _digest(value: object) -> str:
    return blake2b(msgspec.msgpack.encode(value), digest_size=16).hexdigest()
