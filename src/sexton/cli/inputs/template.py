"""Finds the placeholders in a command once, and fills them in for each job.

Values are never scanned for placeholders, and never become part of a shell script's text.
"""

import os
import re
from collections.abc import Callable, Sequence
from itertools import zip_longest
from shlex import join, quote
from typing import Literal, NamedTuple

from sexton.model.tasks import SLOT_NUMBER

from .sources import MAX_ARGUMENT_BYTES, InputError, show, too_long

_BRACES = re.compile(r"(?<!\$)\{([^{}]*)\}")
_WORD = re.compile(r"[^\W\d]\w*(?:[.-]\w+)*")
_INTEGER = re.compile(r"([-+]?)0*([1-9][0-9]*|0)")
_ALWAYS_FITS = MAX_ARGUMENT_BYTES // 4  # characters, at UTF-8's widest
_SLOT = SLOT_NUMBER.decode()
_MODIFIED = re.compile(r"(.*?)(//|/\.|/|\.)", re.DOTALL)
_POSITION = re.compile(r"-?[1-9][0-9]*")

ShellName = Literal["/bin/sh", "bash"]


class Item(NamedTuple):
    position: int  # from 1
    argv: list[str]
    tag: str  # the input
    name: str  # the command, for people
    values: Sequence[str] = ()
    template: "Template | None" = None
    shell: ShellName | None = None
    line: int = 0  # of a table

    def quoted(self) -> str:
        """As a line for a shell. It shows every job in slot 1."""
        argv = [word.replace(_SLOT, "1") for word in self.argv]
        if self.shell is None:
            # Without quotes, a shell would take such a program for an assignment.
            is_assignment = "=" in argv[0] and quote(argv[0]) == argv[0]
            program = f"'{argv[0]}'" if is_assignment else quote(argv[0])
            return " ".join([program, *map(quote, argv[1:])])
        from sexton.client.shell import with_values

        script = with_values(argv[2], argv[4:])
        if script is None:
            return join(argv)
        # What changes a shell would reach the lines after it.
        changes = r"\b(cd|exec|exit|export|set|trap|ulimit|umask|unset)\b|(^|[;&|]\s*)(\w+=|\. )|\n"
        is_plain = self.shell == "/bin/sh" and not re.search(changes, script)
        return script if is_plain else join([self.shell, "-c", script])

    def expand(self, word: str) -> list[str]:
        """Fills in the placeholders of a flag's value."""
        return self.template.expand(word, self.position, self.values) if self.template else [word]

    def params(self) -> dict[str, str]:
        names = self.template.names if self.template else ()
        return dict(zip_longest(names, self.values, fillvalue=""))

    def place(self, word: str) -> str:
        """For a message: where the values come from that fill in a flag's value."""
        assert self.template
        if not self.line:
            return f"input {self.position} ({show(self.tag, 60)})"
        columns = ", ".join(show(self.template.names[at], 40) for at in self.template.used_by(word))
        return f"{self.template.source}, line {self.line}" + f", column {columns}" * bool(columns)


class _Placeholder(NamedTuple):
    text: str
    width: int  # how many values `get` returns
    needs: int  # how many values a row must have
    get: Callable[[int, Sequence[str]], Sequence[str]]


_WordParts = list[str | _Placeholder]


def column_names(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """The braces that may name a table's columns, and those among them that must."""
    names = [name for word in words for name in _BRACES.findall(word) if re.search(r"\w", name)]
    required = [name for name in names if _WORD.fullmatch(_split_modifier(name)[0])]
    return [name for name in names if not name.isdigit()], required


def script_item(position: int, script: str, shell: ShellName, template: "Template") -> Item:
    """`template` is for the placeholders in flags."""
    argv = _checked(_shell_argv(shell, script))
    return Item(position, argv, script, script, (script,), template, shell)


def _param_names(columns: Sequence[str]) -> list[str]:
    """A column with no name, or with an earlier one's, goes by its number too."""
    names: dict[str, None] = {}
    for number, column in enumerate(columns, 1):
        name = column or str(number)
        while name in names:
            name += f"_{number}"
        names[name] = None
    return list(names)


class Template:
    """A command for rows of `width` values.

    `numbered` allows {1} and up, and `column` looks up a table's names. With `append`, a command
    that has no placeholder gets the values as its last arguments. A `literal` one has none.
    """

    def __init__(
        self,
        words: Sequence[str],
        shell: ShellName | None,
        *,
        literal: bool = False,
        width: int = 1,
        numbered: bool = False,
        column: Callable[[str, bool], int | None] | None = None,
        append: bool = True,
        columns: Sequence[str] = (),
        source: str = "",
    ) -> None:
        self.names = _param_names(columns or [""] * width)
        self.source = source
        self._parsed: dict[str, _WordParts] = {}
        self._width = width
        self._shell = shell
        self._literal = literal
        # {1} may be a regular expression's, but not where {1.} or the like stands beside it.
        modified = (_split_modifier(name) for word in words for name in _BRACES.findall(word))
        self._numbered = numbered or any(how and _POSITION.fullmatch(at) for at, how in modified)
        self._column = column
        self.script: str | None = None
        self._parameters: list[tuple[_Placeholder, bool]] = []
        everything = _Placeholder("{}", width, width, lambda _, values: values)
        if shell:
            self._words = [self._compile_script(" ".join(words), everything if append else None)]
        else:
            self._words = [[word] if literal else self._parse(word) for word in words]
            if append and not any(map(_placeholders, self._words)):
                self._words.append([everything])
        used = [each for parts in self._words for each in _placeholders(parts)]
        self.has_placeholder = bool(used)
        self.needs = max((each.needs for each in used), default=0)
        self.program = None if shell or _placeholders(self._words[0]) else words[0]

    def fill(self, position: int, values: Sequence[str], line: int = 0) -> Item:
        if self._shell is None:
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
            assert self.script is not None
            argv = _shell_argv(self._shell, self.script)
            for placeholder, arithmetic in self._parameters:
                got = placeholder.get(position, values)
                argv += [_integer(" ".join(got), placeholder)] if arithmetic else got
            name = _join(self._words[0], position, values)
        name = name.replace(_SLOT, "{%}")
        tag = " ".join(values)
        return Item(position, _checked(argv), tag, name, values, self, self._shell, line)

    def is_placeholder(self, name: str) -> bool:
        return self._resolve(name) is not None

    def _parse_flag(self, word: str) -> _WordParts:
        if word not in self._parsed:
            self._parsed[word] = self._parse(word)
        return self._parsed[word]

    def placeholders_in(self, word: str) -> list[str]:
        """Of a flag's value, as they are written."""
        return (
            [] if self._literal else [each.text for each in _placeholders(self._parse_flag(word))]
        )

    def used_by(self, word: str) -> list[int]:
        """The values that a flag takes, by their places."""
        found = [] if self._literal else _placeholders(self._parse_flag(word))
        places = (range(each.needs - each.width, each.needs) for each in found if each.needs)
        return sorted({at for some in places for at in some})

    def expand(self, word: str, position: int, values: Sequence[str]) -> list[str]:
        parts = self._parse_flag(word)
        if any(each.needs > len(values) for each in _placeholders(parts)):
            problem = f"{show(word)} has a placeholder for which input {position} has no value"
            raise InputError(problem)
        if len(parts) == 1 and not isinstance(parts[0], str):
            return list(parts[0].get(position, values))
        return [_join(parts, position, values)]

    def _parse(self, word: str) -> _WordParts:
        parts: _WordParts = []
        end = 0
        for match in _BRACES.finditer(word):
            is_of_git = word.endswith("@{-", 0, match.start() + 2)  # as in git checkout @{-1}
            if not is_of_git and (placeholder := self._resolve(match[1])):
                parts += [word[end : match.start()], placeholder]
                end = match.end()
        return [part for part in (*parts, word[end:]) if part]

    def _resolve(self, name: str) -> _Placeholder | None:
        text, width = "{" + name + "}", self._width
        if name == "":
            return _Placeholder(text, width, width, lambda _, values: values)
        if name in MODIFIERS:
            change = MODIFIERS[name]
            return _Placeholder(text, width, width, lambda _, values: list(map(change, values)))
        if name == "#":
            return _Placeholder(text, 1, 0, lambda position, _: (str(position),))
        # A column's own name may end as a modifier does, as "No." does.
        index, modifier = self._column(name, False) if self._column else None, ""
        if index is None and name == "%":
            return _Placeholder(text, 1, 0, lambda *_: (_SLOT,))
        if index is None:
            base, modifier = _split_modifier(name)
            index = self._index(base, self._numbered or bool(modifier))
            if index is None and modifier and _POSITION.fullmatch(base):
                has = "is only one value" if width == 1 else f"are only {width} values"
                problem = f"{show(text)} names no value, as there {has} for each job"
                raise InputError(f"{problem}; check its number")
        if index is None:
            return None
        at, modify = index, MODIFIERS.get(modifier, str)
        return _Placeholder(text, 1, at + 1, lambda _, values: (modify(values[at]),))

    def _index(self, name: str, numbered: bool) -> int | None:
        if self._column and (found := self._column(name, True)) is not None:
            return found
        if not (numbered and _POSITION.fullmatch(name) and len(name) < 10):
            return None
        number = int(name)
        if abs(number) > self._width:
            return None
        return number - 1 if number > 0 else self._width + number

    def _compile_script(self, text: str, appended: _Placeholder | None) -> _WordParts:
        """Set the script and its parameters, and return the parts of the job's name."""
        from sexton.client import shell
        from sexton.client.shell import ScriptPlaceholder

        def rewrite(parts: _WordParts) -> shell.Script:
            slots = [p if isinstance(p, str) else ScriptPlaceholder(p.text, p.width) for p in parts]
            try:
                return shell.rewrite(slots, bash=self._shell == "bash")
            except ValueError as error:
                raise InputError(str(error)) from None

        parts: _WordParts = [text] if self._literal else self._parse(text)
        script = rewrite(parts)
        if appended and not script.parameters:
            bare = "".join(p if isinstance(p, str) else p.text for p in parts).rstrip()
            parts = [bare + " ", appended]
            script = rewrite(parts)
            if not script.ends_in_argument:
                problem = f"values cannot be added as arguments at the end of {show(text)}"
                raise InputError(problem + "; write {} where they belong")
        by_text = {each.text: each for each in _placeholders(parts)}
        self.script = script.text
        self._parameters = [(by_text[slot.text], number) for slot, number in script.parameters]
        _checked([script.text])
        return [
            part if isinstance(part, str) or index in script.expanded else part.text
            for index, part in enumerate(parts)
        ]


def _placeholders(parts: _WordParts) -> list[_Placeholder]:
    return [part for part in parts if not isinstance(part, str)]


def _join(parts: _WordParts, position: int, values: Sequence[str]) -> str:
    return "".join([p if isinstance(p, str) else " ".join(p.get(position, values)) for p in parts])


def _without_extension(path: str) -> str:
    return os.path.splitext(path)[0]


def _base_name(path: str) -> str:
    # Globs such as */ end in a slash, and an empty name would make out/{/} mean all of out/.
    return path.rstrip("/").rpartition("/")[2] or path


def _directory(path: str) -> str:
    """As `dirname` gives it."""
    head = os.path.dirname(path.rstrip("/")).rstrip("/")
    return head or ("/" if path.startswith("/") else ".")


MODIFIERS: dict[str, Callable[[str], str]] = {
    ".": _without_extension,
    "/": _base_name,
    "//": _directory,
    "/.": lambda path: _without_extension(_base_name(path)),
}


def _split_modifier(name: str) -> tuple[str, str]:
    found = _MODIFIED.fullmatch(name)
    return (found[1], found[2]) if found else (name, "")


def _integer(value: str, placeholder: _Placeholder) -> str:
    """Bash evaluates anything else as an expression, and every shell reads 010 as octal."""
    if value == _SLOT:
        return value
    match = _INTEGER.fullmatch(value)
    if not match:
        raise InputError(
            f"{show(value)} is not an integer, but {show(placeholder.text)} stands in shell "
            "arithmetic; correct the value, or move the placeholder out of the arithmetic"
        )
    return match[1] + match[2]


def _shell_argv(shell: ShellName, script: str) -> list[str]:
    # Without the space, sh would take such a script for options of its own.
    text = " " + script if script.startswith(("-", "+")) else script
    return [shell, "-c", text, os.path.basename(shell)]


def _checked(argv: list[str]) -> list[str]:
    for argument in argv:
        if len(argument) > _ALWAYS_FITS and len(os.fsencode(argument)) > MAX_ARGUMENT_BYTES:
            raise too_long(argument)
    return argv
