"""Finds the placeholders in a command once, and fills them in for each job.

Values are never scanned for placeholders, and never become part of a shell script's text.
"""

import os
import re
from collections.abc import Callable, Sequence
from shlex import quote
from typing import NamedTuple

from .errors import InputError, show
from .sources import MAX_ARGUMENT_BYTES, too_long

_BRACES = re.compile(r"(?<!\$)\{([^{}]*)\}")
_WORD = re.compile(r"[^\W\d]\w*(?:[.-]\w+)*")
_INTEGER = re.compile(r"([-+]?)0*([1-9][0-9]*|0)")
_ALWAYS_FITS = MAX_ARGUMENT_BYTES // 4  # characters, at UTF-8's widest


class Item(NamedTuple):
    position: int  # from 1
    argv: list[str]
    tag: str  # the input
    name: str  # the command, for people
    values: Sequence[str] = ()
    template: "Template | None" = None

    def expand(self, word: str) -> list[str]:
        """Fills in the placeholders of a flag's value."""
        return self.template.expand(word, self.position, self.values) if self.template else [word]


class _Placeholder(NamedTuple):
    text: str
    width: int  # how many values `get` returns
    needs: int  # how many values a row must have
    get: Callable[[int, Sequence[str]], Sequence[str]]


_Parts = list[str | _Placeholder]


def column_names(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """The braces that may name a table's columns, and those among them that must."""
    names = [name for word in words for name in _BRACES.findall(word) if re.search(r"\w", name)]
    return [name for name in names if not name.isdigit()], list(filter(_WORD.fullmatch, names))


def script_item(position: int, script: str) -> Item:
    return Item(position, _checked(_shell_argv(script)), script, script)


class Template:
    """A command for rows of `width` values.

    `numbered` allows {1} and up, and `column` looks up a table's names. With `append`, a command
    that has no placeholder gets the values as its last arguments.
    """

    def __init__(
        self,
        words: Sequence[str],
        shell: bool,
        *,
        width: int = 1,
        numbered: bool = False,
        column: Callable[[str], int | None] | None = None,
        append: bool = True,
    ) -> None:
        self._width = width
        self._numbers = {str(index + 1): index for index in range(width if numbered else 0)}
        self._column = column
        self._script: str | None = None
        self._parameters: list[tuple[_Placeholder, bool]] = []
        everything = _Placeholder("{}", width, width, lambda _, values: values)
        if shell:
            self._words = [self._compile_script(" ".join(words), everything if append else None)]
        else:
            self._words = [self._parse(word) for word in words]
            if append and not any(map(_placeholders, self._words)):
                self._words.append([everything])
        used = [each for parts in self._words for each in _placeholders(parts)]
        self.has_placeholder = bool(used)
        self.needs = max((each.needs for each in used), default=0)
        self.program = None if shell or _placeholders(self._words[0]) else words[0]

    def fill(self, position: int, values: Sequence[str]) -> Item:
        if self._script is None:
            argv: list[str] = []
            for parts in self._words:
                if len(parts) != 1:
                    argv.append(_join(parts, position, values))
                elif isinstance(part := parts[0], str):
                    argv.append(part)
                else:
                    argv += part.get(position, values)
            name = " ".join(map(quote, argv))
        else:
            argv = _shell_argv(self._script)
            for placeholder, arithmetic in self._parameters:
                got = placeholder.get(position, values)
                argv += [_integer(" ".join(got), placeholder)] if arithmetic else got
            name = _join(self._words[0], position, values)
        return Item(position, _checked(argv), " ".join(values), name, values, self)

    def expand(self, word: str, position: int, values: Sequence[str]) -> list[str]:
        parts = self._parse(word)
        if any(each.needs > len(values) for each in _placeholders(parts)):
            raise InputError(
                f"{show(word)} has a placeholder for which input {position} has no value"
            )
        if len(parts) == 1 and not isinstance(parts[0], str):
            return list(parts[0].get(position, values))
        return [_join(parts, position, values)]

    def _parse(self, word: str) -> _Parts:
        parts: _Parts = []
        end = 0
        for match in _BRACES.finditer(word):
            if placeholder := self._resolve(match[1]):
                parts += [word[end : match.start()], placeholder]
                end = match.end()
        return [part for part in (*parts, word[end:]) if part]

    def _resolve(self, name: str) -> _Placeholder | None:
        text, width = "{" + name + "}", self._width
        if name == "":
            return _Placeholder(text, width, width, lambda _, values: values)
        if name in (".", "/"):
            change = _without_extension if name == "." else _base_name
            return _Placeholder(text, width, width, lambda _, values: list(map(change, values)))
        if name == "#":
            return _Placeholder(text, 1, 0, lambda position, _: (str(position),))
        found = self._column(name) if self._column else None
        index = self._numbers.get(name) if found is None else found
        if index is None:
            return None
        return _Placeholder(text, 1, index + 1, lambda _, values: (values[index],))

    def _compile_script(self, text: str, appended: _Placeholder | None) -> _Parts:
        """Set the script and its parameters, and return the parts of the job's name."""
        from .shell import Slot, rewrite

        parts = self._parse(text)
        script = rewrite([p if isinstance(p, str) else Slot(p.text, p.width) for p in parts])
        if appended and not script.parameters:
            bare = "".join(p if isinstance(p, str) else p.text for p in parts).rstrip()
            parts = [bare + " ", appended]
            script = rewrite([bare + " ", Slot(appended.text, appended.width)])
            if not script.ends_in_argument:
                raise InputError(
                    f"values cannot be added as arguments at the end of {show(text)}; "
                    "write {} where they belong"
                )
        by_text = {each.text: each for each in _placeholders(parts)}
        self._script = script.text
        self._parameters = [(by_text[slot.text], number) for slot, number in script.parameters]
        _checked([script.text])
        return [
            part if isinstance(part, str) or index in script.expanded else part.text
            for index, part in enumerate(parts)
        ]


def _placeholders(parts: _Parts) -> list[_Placeholder]:
    return [part for part in parts if not isinstance(part, str)]


def _join(parts: _Parts, position: int, values: Sequence[str]) -> str:
    return "".join([p if isinstance(p, str) else " ".join(p.get(position, values)) for p in parts])


def _without_extension(path: str) -> str:
    return os.path.splitext(path)[0]


def _base_name(path: str) -> str:
    # Globs such as */ end in a slash, and an empty name would make out/{/} mean all of out/.
    return path.rstrip("/").rpartition("/")[2] or path


def _integer(value: str, placeholder: _Placeholder) -> str:
    """Bash evaluates anything else as an expression, and every shell reads 010 as octal."""
    match = _INTEGER.fullmatch(value)
    if not match:
        raise InputError(
            f"{show(value)} is not an integer, but {show(placeholder.text)} stands in shell "
            "arithmetic; correct the value, or move the placeholder out of $((...))"
        )
    return match[1] + match[2]


def _shell_argv(script: str) -> list[str]:
    # Without the space, sh would take such a script for options of its own.
    return ["/bin/sh", "-c", " " + script if script.startswith(("-", "+")) else script, "sh"]


def _checked(argv: list[str]) -> list[str]:
    for argument in argv:
        if len(argument) > _ALWAYS_FITS and len(os.fsencode(argument)) > MAX_ARGUMENT_BYTES:
            raise too_long(argument)
    return argv
