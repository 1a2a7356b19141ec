"""What a pilot's set-up lines say, for what cannot be seen in what they changed.

A line may set a variable to the value that it had, or unset one that only a job's submitter has.
That changes nothing on the node, but must hold for jobs. The lines cannot be run again for each
submitter, as they may do anything. So their text is read, with that of the files that they source,
and is believed only where the node's environment agrees with it.
"""

import os
import re
from collections.abc import Mapping
from contextlib import suppress

from sexton.model import set_up

_WORD = rb"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\$\([^)]*\)|`[^`]*`|\\.|[^\s;&|()])"""
_START = rb"(?:^|[\s;&|({)])"
# Of sh, csh and fish.
_ASSIGN = re.compile(
    rb"%s(?:(\w+)=|setenv[ \t]+(\w+)[ \t]+|set(?:[ \t]+-\w+)+[ \t]+(\w+)[ \t]+)(%s*)"
    % (_START, _WORD)
)
_UNSET = re.compile(
    rb"(?:^|[;&|{]|\bthen)\s*(?:unset(?:env| -v)?|set (?:-g?eg?|--erase))((?: +\w+)+)"
)
_SOURCE = re.compile(rb"(?:^|[;&|{]|\bthen)\s*(?:source|\.)[ \t]+(%s+)" % _WORD)
_VARIABLE = re.compile(rb"'([^']*)'|\$(\w+)|\$\{(\w+)\}|\\(.)|\"|^(~)(?=/|$)")
_LIST_REFERENCE = re.compile(rb"(?<=:)\$(\w+|\{\w+\})(?![\w/])|\$\{?(\w*PATH\b\}?|\w+\}?(?=:))")
_MAX_FILES = 50
_MAX_FILE_BYTES = 1 << 18


def _refers_to(name: bytes, word: bytes) -> re.Match[bytes] | None:
    return re.search(rb"\$\{?%s\b" % re.escape(name), word)


class SetUpText:
    def __init__(self, text: bytes, env: Mapping[bytes, bytes]) -> None:
        """`env` is the node's, after the lines."""
        self._env = env
        self._locals: dict[bytes, bytes] = {}
        self._files: set[bytes] = set()
        self.assigned: set[bytes] = set()  # whatever they were before
        self.unset: set[bytes] = set()
        self.extended: set[bytes] = set()  # as lists
        self.appended: set[bytes] = set()
        self._paths: set[bytes] = set()
        self._filters: dict[bytes, bytes] = {}  # the lines that take entries out of each list
        self._loaded = set_up.loaded_by(text)
        self._read(text, is_file=False)

    def _expand(self, word: bytes) -> bytes:
        def value(found: re.Match[bytes]) -> bytes:
            if name := found[2] or found[3] or (found[5] and b"HOME"):
                return self._env.get(name, self._locals.get(name, b""))
            return found[1] or found[4] or b""

        return _VARIABLE.sub(value, word)

    def _read(self, text: bytes, *, is_file: bool) -> None:
        for line in text.splitlines():
            if line.lstrip().startswith(b"#"):
                continue
            for *names, word in _ASSIGN.findall(line):
                self._on_assignment(b"".join(names), word, line)
            spelled_out = self._expand(_LIST_REFERENCE.sub(b"", line))
            self._paths.update(re.findall(rb"/[^\s:;&|()*]*", spelled_out))
            for names in _UNSET.findall(line):
                # In a file, one that does not begin its line is likely part of a function.
                if not is_file or line.startswith((b"unset", b"set ")):
                    self.unset.update(names.split())
            for word in _SOURCE.findall(line):
                self._read_file(os.path.join(self._env.get(b"PWD", b"/"), self._expand(word)))

    def _read_file(self, path: bytes) -> None:
        if path not in self._files and len(self._files) < _MAX_FILES and os.path.isfile(path):
            self._files.add(path)
            with suppress(OSError), open(path, "rb") as file:
                self._read(file.read(_MAX_FILE_BYTES), is_file=True)

    def _on_assignment(self, name: bytes, word: bytes, line: bytes) -> None:
        value = self._locals[name] = self._expand(word)
        if itself := _refers_to(name, word):
            if re.search(rb"\$\{%s[#%%/]|\b(sed|grep)\b" % name, line):
                self._filters[name] = self._filters.get(name, b"") + value + b"\n"
            elif re.search(rb":(?![-=?])", word):
                self.extended.add(name)
                if not word[: itself.start()].strip(b'"'):
                    self.appended.add(name)
        elif value == self._env.get(name):
            self.assigned.add(name)
            self._paths.update(value.split(b":"))
        elif name in self._env and re.search(rb"\$\(|`", word):
            self.assigned.add(name)

    def loads(self, value: bytes) -> bool:
        """Whether the value is, or lies in a directory named after, something that a line loads."""
        patterns = (rb"(^|/)%s($|[/-])" % re.escape(each.strip(b"/")) for each in self._loaded)
        return any(re.search(pattern, value) for pattern in patterns)

    def names(self, directory: bytes) -> bool:
        return directory in self._paths or self.loads(directory)

    def removes(self, name: bytes, directory: bytes) -> bool:
        pattern = rb"(?<![\w.])%s(?![\w.-]|/\w)" % re.escape(directory)
        return bool(directory and re.search(pattern, self._filters.get(name, b"")))
