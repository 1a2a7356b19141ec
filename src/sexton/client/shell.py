"""Reads a shell script: to outline its syntax, or to make each placeholder read a variable.

No value is seen here, so none can become script text. The scanner follows just enough of the
shell's grammar to know which quotes surround a placeholder, and copies all else as it is. Syntax
errors are left for the shell to report.
"""

import re
import shlex
from collections import deque
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

_MARK = "\0"  # stands for a placeholder: no command line can hold it
_WORD_ENDS = " \t\n;&|()<>"
_BEFORE_COMMAND = {"!", "{", "do", "elif", "else", "if", "then", "until", "while"}
_QUOTED = "\1"
_COMPARISON = r"-(?:eq|ne|lt|le|gt|ge)"
_SUBSCRIPT = rf"\[(?=[^\]\n]*{_MARK}[^=\n;]*\]\+?=)"  # of an assignment to an array
_RANGE = re.compile(rf"\{{(?=[^}}]*{_MARK})[-\w{_MARK}]+(\.\.[-\w{_MARK}]+){{1,2}}\}}")


class ScriptPlaceholder(NamedTuple):
    text: str  # the placeholder as written
    width: int  # how many values it has


class Script(NamedTuple):
    text: str
    parameters: list[tuple[ScriptPlaceholder, bool]]  # and whether it is a number for arithmetic
    expanded: set[int]  # indexes of the parts that are neither commented out nor escaped
    ends_in_argument: bool  # the last placeholder is an argument of a command, all by itself


class Word(NamedTuple):
    text: str
    bare: str  # with a control character for each part that is quoted or expanded


class Simple(NamedTuple):
    """A simple command, less its assignments and redirections."""

    words: list[Word]
    end: str  # the operator after it

    @property
    def name(self) -> str:
        return self.words[0].text if self.words else ""


class Syntax(NamedTuple):
    commands: list[Simple]
    constructs: list[str]  # operators and expansions, as they are written


class _In(Enum):
    BARE = auto()
    DOUBLE_QUOTES = auto()
    HERE_DOCUMENT = auto()
    ARITHMETIC = auto()


def outline(script: str) -> Syntax:
    syntax = Syntax([], [])
    _Scanner(script.replace(_MARK, ""), _Placeholders([]), syntax, bash=False).commands()
    return syntax


def rewrite(parts: Sequence[str | ScriptPlaceholder], *, bash: bool) -> Script:
    """Raises ValueError for a placeholder where no variable would be read."""
    slots = _Placeholders(parts)
    marked = "".join(part if isinstance(part, str) else _MARK for part in parts)
    text = _Scanner(marked, slots, Syntax([], []), bash).commands()
    names = [name for group in slots.variables.values() for name in group]
    if names:
        # Functions, `shift` and `set --` change $1. On the first line, so line numbers hold.
        copies = " ".join(f"{name}=${{{number}}}" for number, name in enumerate(names, 1))
        text = f"{copies}; set --; {text}"
    return Script(text, list(slots.variables), slots.expanded, slots.last_is_argument)


def with_values(script: str, values: Sequence[str]) -> str | None:
    """A rewritten script with its values in place, for people. None where that takes more care."""
    if not values:
        return script
    text = script.partition("; set --; ")[2]
    if re.search(r'`|<<|\\"|\$\{(?!_sexton_)|\$\w*"?\$\{', text):
        return None
    if any("!" in value or not value.isprintable() for value in values):
        return None

    def fill(found: re.Match[str]) -> str:
        if found[2]:  # it is among other text, in double quotes or in arithmetic
            return re.sub(r'[\\$`"]', r"\\\g<0>", values[int(found[2]) - 1])
        value = values[int(found[1]) - 1]
        is_syntax = re.search("[=,]", value) or text.startswith(("<", ">"), found.end())
        return f"'{value}'" if is_syntax and shlex.quote(value) == value else shlex.quote(value)

    return re.sub(r'"\$\{_sexton_(\d+)\}"|\$\{_sexton_(\d+)\}', fill, text)


class _Placeholders:
    """The placeholders, handed out in the order of their marks."""

    def __init__(self, parts: Sequence[str | ScriptPlaceholder]) -> None:
        self._waiting = deque((at, p) for at, p in enumerate(parts) if not isinstance(p, str))
        self.variables: dict[tuple[ScriptPlaceholder, bool], list[str]] = {}
        self.expanded: set[int] = set()
        self.last_is_argument = False

    def _next(self) -> tuple[int, ScriptPlaceholder]:
        self.last_is_argument = False
        return self._waiting.popleft()

    def expand(self, between: str = " ", *, arithmetic: bool = False) -> str:
        index, slot = self._next()
        self.expanded.add(index)
        taken = sum(map(len, self.variables.values()))
        fresh = [f"_sexton_{taken + n + 1}" for n in range(1 if arithmetic else slot.width)]
        names = self.variables.setdefault((slot, arithmetic), fresh)
        return between.join(f"${{{name}}}" for name in names)

    def restore(self, text: str) -> str:
        return re.sub(_MARK, lambda _: self._next()[1].text, text)

    def refuse(self, text: str, place: str, remedy: str) -> None:
        if _MARK in text:
            raise ValueError(f"{self._next()[1].text!r} cannot be filled in {place}; {remedy}")


class _Scanner:
    """Each method consumes one construct and returns its new text."""

    def __init__(self, text: str, slots: _Placeholders, syntax: Syntax, bash: bool) -> None:
        self._text = text
        self._at = 0
        self._slots = slots
        self._syntax = syntax
        self._bash = bash
        self._is_evaluated = False  # bash takes the present word for arithmetic

    def _within(self, text: str) -> "_Scanner":
        return _Scanner(text, self._slots, self._syntax, self._bash)

    def _note(self, pattern: str) -> None:
        """Adds the construct that begins here, if there is one, to the outline."""
        if match := re.compile(pattern).match(self._text, self._at):
            self._syntax.constructs.append(match[0])

    def _take(self, pattern: str) -> str:
        match = re.compile(pattern, re.DOTALL).match(self._text, self._at)
        if not match:
            return ""
        self._at = match.end()
        return match[0]

    def commands(self, *, nested: bool = False) -> str:
        """Commands up to the end or, when nested, through the `)` that closes `$(`."""
        out = ""
        opened: list[str] = []  # "(" and "case", in which `)` ends a pattern
        documents: list[tuple[str, bool]] = []  # here-documents that begin on the next line
        at_command, redirecting = True, False
        words: list[Word] = []
        in_pattern = in_test = in_array = False  # of a case; between [[ and ]]; after =(
        was_evaluated = self._is_evaluated
        while self._at < len(self._text):
            self._is_evaluated = False
            self._note(r"&>|>&[ \t]*\S|\|&|<<<|[<>]\(|;;?&")
            if token := self._take(r"[ \t]+|\\\n|[0-9]+(?=[<>])"):
                out += token
            elif token := self._take(r"#[^\n]*"):
                out += self._slots.restore(token)
            elif token := self._take(r"<<(?!<)-?[ \t]*"):
                word = self._take(rf"""(?:'[^']*'|"[^"]*"|\\.|[^{_WORD_ENDS}])*""")
                self._slots.refuse(word, "as a here-document's delimiter", "use a fixed word")
                documents.append((word, "-" in token))
                out += token + word
            elif token := self._take(r"<<<|[<>][&|>]?" + "|&>>?" * self._bash):
                out += token
                redirecting = True
            elif token := self._take(r"\(\("):
                out += token + (body := self._arithmetic())
                self._syntax.constructs.append(token + body)
            elif token := self._take(r";;|\|\||[\n;&|()]"):
                out += token
                if not in_pattern:
                    self._syntax.commands.append(Simple(words, token))
                words = []
                in_pattern = token == ";;" or (in_pattern and token != ")")
                in_array = out.endswith("=(") or (in_array and token != ")")
                at_command, redirecting = True, False
                if token == "\n":
                    out += "".join(self._here_document(*document) for document in documents)
                    documents.clear()
                elif token == "(":
                    opened.append(token)
                elif token == ")" and opened[-1:] == ["("]:
                    opened.pop()
                elif token == ")" and nested and not opened:
                    break
            elif redirecting:
                out += self.text(_WORD_ENDS, _In.BARE)
                redirecting = False
            elif self._is_number(words, in_test):
                self._is_evaluated = True
                out += self.text(_WORD_ENDS, _In.BARE)
                words.append(Word(_QUOTED, _QUOTED))
            elif (at_command or in_array) and (
                token := self._take(_SUBSCRIPT if in_array else rf"\w+{_SUBSCRIPT}")
            ):
                out += token + self.text("]", _In.ARITHMETIC) + self.text(_WORD_ENDS, _In.BARE)
            elif self._take(rf"{_MARK}(?![^{_WORD_ENDS}])"):
                subject = re.search(r"\bcase[ \t]+\Z", out) and opened[-1:] == ["case"]
                out += '"' + self._slots.expand(" " if subject else '" "') + '"'
                self._slots.last_is_argument = not at_command
                at_command = False
                words.append(Word(_QUOTED, _QUOTED))
            else:
                self._refuse_range()
                bare: list[str] = []
                word = self.text(_WORD_ENDS, _In.BARE, bare)
                out += word
                if re.fullmatch(r"\w+\+?=", word) and self._text.startswith("(", self._at):
                    self._syntax.constructs.append("=(")
                in_test = (at_command and word == "[[") or (in_test and word != "]]")
                if word == "in" and len(words) == 2 and words[0].text == "case":
                    in_pattern = True
                if at_command and word == "case":
                    opened.append(word)
                elif at_command and word == "esac" and opened[-1:] == ["case"]:
                    opened.pop()
                    in_pattern = False
                at_command &= word in _BEFORE_COMMAND or bool(re.match(r"\w+=", word))
                if not at_command:
                    words.append(Word(word, "".join(bare)))
        self._syntax.commands.append(Simple(words, ""))
        self._is_evaluated = was_evaluated
        return out

    def _is_number(self, before: list[Word], in_test: bool) -> bool:
        """Whether bash evaluates the next word, which would run what a value holds."""
        is_let = bool(before) and before[0].text == "let"
        rest = self._text[self._at :] if is_let or in_test else ""
        if _MARK not in rest:
            return False
        ahead = _Scanner(rest.replace(_MARK, "x"), _Placeholders([]), Syntax([], []), self._bash)
        ahead.text(_WORD_ENDS, _In.BARE)
        follows = before and re.fullmatch(_COMPARISON, before[-1].text)
        precedes = re.compile(rf"\s+{_COMPARISON}\s").match(rest, ahead._at)
        return _MARK in rest[: ahead._at] and bool(is_let or follows or precedes)

    def _refuse_range(self) -> None:
        """Bash expands braces before variables."""
        word = re.compile(rf"""[^{_WORD_ENDS}'"\\]*""").match(self._text, self._at)
        if word and (found := _RANGE.search(word[0])):
            self._slots.refuse(found[0], "inside a range in braces", "write $(seq FIRST LAST)")

    def text(self, ends: str, place: _In, bare: list[str] | None = None) -> str:
        """Text with expansions in it, up to but without one of the characters in `ends`."""
        out = ""
        while self._at < len(self._text) and (char := self._text[self._at]) not in ends:
            self._at += 1
            if bare is not None:
                bare.append(_QUOTED if char in "\\'\"`$" else char)
            if char == _MARK:
                is_number = place is _In.ARITHMETIC or self._is_evaluated
                expansion = self._slots.expand(arithmetic=is_number)
                out += f'"{expansion}"' if place is _In.BARE else expansion
            elif char == "\\" and place is _In.BARE:
                out += char + self._slots.restore(self._take("."))
            elif char == "\\":
                # Before a placeholder it is a plain backslash, and must not escape our `$`.
                out += char + (char if self._text.startswith(_MARK, self._at) else self._take("."))
            elif char == "'" and place is _In.BARE:
                out += char + self._single_quoted(r"[^']*'?", reopen="'")
            elif char == '"' and place is not _In.HERE_DOCUMENT:
                inner = place if place is _In.ARITHMETIC else _In.DOUBLE_QUOTES
                out += char + self.text('"', inner) + self._take('"')
            elif char == "(" and place is _In.ARITHMETIC:
                out += char + self.text(")", place) + self._take(r"\)")
            elif char == "`":
                out += char + self._backticks(place)
            elif char == "$":
                out += (expansion := char + self._after_dollar(place))
                self._syntax.constructs.append(expansion)
            else:
                out += char
        return out

    def _single_quoted(self, pattern: str, reopen: str) -> str:
        def fill(_: re.Match[str]) -> str:
            return f'\'"{self._slots.expand(arithmetic=self._is_evaluated)}"{reopen}'

        return re.sub(_MARK, fill, self._take(pattern))

    def _arithmetic(self) -> str:
        return "".join(self.text(")", _In.ARITHMETIC) + self._take(r"\)") for _ in "))")

    def _after_dollar(self, place: _In) -> str:
        if token := self._take(r"\(\("):
            return token + self._arithmetic()
        if token := self._take(r"\("):
            return token + self.commands(nested=True)
        if token := self._take(r"\["):  # bash's older arithmetic
            return token + self.text("]", _In.ARITHMETIC)
        if token := self._take(r"\{[#!]?(?:\w+|[-@*#?$!])?"):
            operator = self._text[self._at : self._at + 2]
            if re.match(r"\[|:[^-=?+]", operator):  # bash's subscripts and substrings
                place = _In.ARITHMETIC
            elif operator.startswith(("#", "%", "/")) and place is not _In.ARITHMETIC:
                place = _In.BARE  # outer quotes do not reach into a pattern
            return token + self.text("}", place) + self._take(r"\}")
        if place is _In.BARE and self._take("'"):
            return "'" + self._single_quoted(r"(?:\\.|[^'])*'?", reopen="$'")
        return self._take(r"\$|\w+")

    def _backticks(self, place: _In) -> str:
        """The shell removes one level of backslashes before it reads what is inside."""
        body = self._take(r"(?:\\.|[^`])*")
        special = r'\\`"' if place is _In.DOUBLE_QUOTES else r"\\`"
        commands = self._within(re.sub(rf"\\([{special}$])", r"\1", body)).commands()
        if _MARK in body:
            body = re.sub(rf"[{special}]", r"\\\g<0>", commands)
        return body + self._take("`")

    def _here_document(self, word: str, indented: bool) -> str:
        delimiter = re.sub(r"""'([^']*)'|"([^"]*)"|\\(.)""", r"\1\2\3", word)
        last_line = (r"\t*" if indented else "") + re.escape(delimiter) + r"(?:\n|\Z)"
        body = self._take(rf"(?:(?!{last_line})[^\n]*\n?)*")
        if delimiter == word:
            body = self._within(body).text("", _In.HERE_DOCUMENT)
        else:
            remedy = f"remove the quotes from {word!r}"
            self._slots.refuse(body, "inside a quoted here-document", remedy)
        return body + self._take(last_line)
