"""Reads a file, a pipe or a terminal as lines or as NUL-separated records.

Memory is bounded whatever arrives, a line is handed on as soon as it is complete, every byte
survives `os.fsencode`, and reading a terminal never stops the process.
"""

import io
import os
import select
import signal
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

MAX_ARGUMENT_BYTES = 128 * 1024 - 1  # Linux's MAX_ARG_STRLEN counts the closing NUL
_CHUNK_BYTES = 64 * 1024
_UTF16_MARKS = ("\udcff\udcfe", "\udcfe\udcff")
_WORKBOOK_MARKS = ("PK\x03\x04", "\udcd0\udccf\x11\udce0")  # .xlsx and .ods; .xls

# Tells the user of something that may be a mistake, and goes on.
Warn = Callable[[str], None]


class InputError(Exception):
    """Names the value, the cause and the next step, in one printable line."""


def show(value: str, limit: int = 200) -> str:
    """Quote a value for a message, with control characters and undecodable bytes escaped."""
    return repr(value[:limit]).replace("\\udc", "\\x") + ("..." if len(value) > limit else "")


def too_long(value: str) -> InputError:
    return InputError(
        f"{show(value, 40)} is past Linux's limit of 128 KiB for one argument; "
        "check what separates the values, or pass this one in a file"
    )


class _InputFile(io.FileIO):
    """A descriptor whose reads wait for data, and fail where they would raise SIGTTIN."""

    def readinto(self, buffer: Any) -> int:
        while (size := self._read_once(buffer)) is None:
            # Another process made the shared descriptor non-blocking, and may rely on that.
            poller = select.poll()
            poller.register(self, select.POLLIN)
            poller.poll()
        return size

    def _read_once(self, buffer: Any) -> int | None:
        if not self.isatty():
            return super().readinto(buffer)

        # Ctrl-Z and `bg` can take the terminal away at any time.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTTIN})
        try:
            return super().readinto(buffer)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class InputSource:
    """An open input, `-` being stdin. Each reading of a regular file begins at the same place."""

    def __init__(self, path: str) -> None:
        self.name = "stdin" if path == "-" else show(path)
        try:
            if path == "-" and sys.__stdin__ is None:
                # It was closed at startup, so descriptor 0 may be some other file by now.
                raise OSError
            # Not sys.stdin: a daemon thread that holds its lock aborts the interpreter's exit.
            self._file = _InputFile(0, closefd=False) if path == "-" else _InputFile(path)
        except OSError as error:
            if path == "-":
                problem = "the input should come from stdin, which is closed"
                raise InputError(f"{problem}; pipe it in, or list values after :::") from None
            raise InputError(f"cannot open {self.name}: {error.strerror}; check the path") from None
        self.status = os.fstat(self._file.fileno())
        self.regular = stat.S_ISREG(self.status.st_mode)
        self.is_stdin = path in ("-", "/dev/stdin", "/dev/fd/0", "/proc/self/fd/0")
        self.typed = self._file.isatty()
        self._start = self._file.tell() if self.regular else 0
        try:
            self._check_terminal()
        except InputError:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()

    def is_ready_within(self, timeout_s: float) -> bool:
        self._check_terminal()
        return bool(select.select([self._file], [], [], timeout_s)[0])

    def records(self) -> Iterator[str]:
        """NUL-separated values, exactly as they are."""
        rest = b""
        with self._reading() as stream:
            while chunk := stream.read1(_CHUNK_BYTES):
                *whole, rest = (rest + chunk).split(b"\0")
                yield from map(os.fsdecode, whole)
                if len(rest) > MAX_ARGUMENT_BYTES:
                    raise too_long(os.fsdecode(rest))
        if rest:
            yield os.fsdecode(rest)

    def values(self) -> Iterator[str]:
        """One value a line, less blank lines."""
        return filter(str.strip, self.stripped_lines())

    def stripped_lines(self) -> Iterator[str]:
        """Without their endings. A lone CR ends no line, since a file name may hold one."""
        for line in self.lines(newline="\n", on_nul="use -0 for NUL-separated values"):
            yield line.removesuffix("\n").removesuffix("\r")

    def commands(self) -> Iterator[tuple[int, str]]:
        """One command a line, with its number, less blank lines and comments."""
        for number, line in enumerate(self.lines(), 1):
            if line.lstrip()[:1] not in ("", "#"):
                yield number, line.removesuffix("\n")

    def lines(
        self,
        *,
        limit_kib: int = 128,
        newline: str | None = None,
        on_nul: str = "give a text file (-0 is only for values on stdin)",
    ) -> Iterator[str]:
        """Every line, with its ending."""
        limit = limit_kib * 1024 + len("\r\n")
        recode = sys.getfilesystemencoding() != "utf-8"
        with self._reading() as stream:
            text = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", newline)
            for number, line in enumerate(iter(lambda: text.readline(limit), ""), 1):
                if number == 1:
                    self._check_format(line)
                if "\0" in line:
                    raise self.error(number, f"it holds a NUL byte; {on_nul}")
                if len(line) == limit:
                    raise self.error(
                        number,
                        f"{show(line, 40)} is longer than {limit_kib} KiB, too much for a "
                        "command; check the line endings, or pass the value in a file",
                    )
                yield os.fsdecode(line.encode(errors="surrogateescape")) if recode else line

    def error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.name}, line {line}: {problem}")

    @contextmanager
    def _reading(self) -> Iterator["io.BufferedReader[_InputFile]"]:
        try:
            if self.regular:
                self._file.seek(self._start)
            # Wrappers close what they wrap, and the descriptor must outlive a first pass.
            with io.BufferedReader(_InputFile(self._file.fileno(), closefd=False)) as stream:
                yield stream
        except OSError as error:
            self._check_terminal()
            problem = f"cannot read {self.name}: {error.strerror}"
            raise InputError(f"{problem}; give a readable file or pipe") from None

    def _check_terminal(self) -> None:
        if not self.typed:
            return
        try:
            foreground = os.tcgetpgrp(self._file.fileno())
        except OSError:  # the terminal of another session
            foreground = None
        if foreground != os.getpgrp():
            problem = f"{self.name} is a terminal, and sexton is not in its foreground"
            raise InputError(f"{problem}; pipe the input in, or list values after :::")

    def _check_format(self, first_line: str) -> None:
        if first_line.startswith(_UTF16_MARKS):
            raise InputError(f"{self.name} looks like UTF-16; save it as UTF-8")
        if first_line.startswith(_WORKBOOK_MARKS):
            problem = f"{self.name} is a workbook (.xlsx, .ods, .xls) or a zip file, not text"
            raise InputError(f"{problem}; save it as CSV")
