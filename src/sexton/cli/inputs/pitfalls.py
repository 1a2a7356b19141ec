"""Points out what means one thing to GNU parallel or bash, and would mean another here.

What nobody could mean is refused. What may be right runs as it is written, with a warning.
No job inherits sexton's stdin or the descriptors of `<(...)`. Nothing here reads from them, as
stdin may belong to a loop around sexton.
"""

import fcntl
import os
import re
import stat
import sys
import termios
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from sexton.contain.command import find_program, missing_interpreter

from .sources import InputError, Warn, show

_PERL = re.compile(r"(?<!\$)\{(?:-?\d+\s*)?=.*?=\}", re.DOTALL)
_PLUS = re.compile(r"(?<!\$)\{(?:-?\d+)?(?:\+/|\+\.{1,3}|/\.{2,3}|##|0[%#]|choose_k)\}")
# These could be a regular expression, a format or a program too.
_MAYBE_PLUS = re.compile(
    r"(?<![$\\{])\{(?:\d*\.{2,3}|\d*:-[^{}\s]+|:\d+(?::\d+)?|\d*[#%^][^{}\s]+|,,[^{}\s,]+"
    r"|\d*/[^{}\s]+/[^{}\s;]*|slot|uniq)\}"
)
_POSITION = re.compile(r"(?<![$@\\\])}])\{(0|-?[1-9]\d?)\}")
_OWN_BRACES = re.compile(
    r"\bfind\b.*\s-(?:exec|ok)(?:dir)?\s[^;+|]*(?<!\\)\{\}|\bxargs\s[^|;]*-I\s*'?\{\}", re.DOTALL
)
_OPERATOR = re.compile(r"\|[|&]?|&&?|;|<|<<<|[12&]?>>?(?:&[12]|[\w/{~][^\s<>]*|\./\S+)?")
# These read operators themselves, or hand their words to a shell.
_READ_OPERATORS = ("[", "expr", "parallel", "sexton", "ssh", "test", "tmux", "watch")
_TAKE_PATTERNS = ("egrep", "fgrep", "grep", "rg", "zgrep")
_TAKES_TEXT = re.compile(r"-[dtFse]|--?[\w-]*(?:sep|delim)[\w-]*")
_SHELLS = (b"sh", b"bash", b"dash", b"ksh", b"zsh")
_SCRIPT_BYTES = 64 << 10
_DESCRIPTOR = re.compile(r"(?<![\w/.])/(?:dev|proc/self)/fd/([0-9]{1,7})\b")
_STDIN = re.compile(r"(?<![\w/.])/(?:dev/stdin|(?:dev|proc/self)/fd/0)\b")


def check_braces(
    words: Sequence[str], is_placeholder: Callable[[str], bool], has_input: bool, warn: Warn
) -> None:
    text = " ".join(words)
    remedy = "do that in a script, or add --literal if the braces are the command's own"
    for pattern in (_PERL, _PLUS, _MAYBE_PLUS):
        for found in pattern.finditer(text):
            kind = "a Perl expression" if pattern is _PERL else "a placeholder of --plus"
            problem = f"{show(found[0])} is {kind} to GNU parallel, but sexton has none; {remedy}"
            if not has_input or is_placeholder(found[0][1:-1]):
                continue
            if pattern is not _MAYBE_PLUS:
                raise InputError(problem)
            if not re.search(r"\.format\b|\bpython[\d.]* -c|\b(date|printf|sed) ", text):
                warn(problem)
    for found in _POSITION.finditer(text) if has_input and ".format" not in text else ():
        repeats = found[1] != "1" and re.match(r"[\w.]", text[: found.start()][-1:])
        if not repeats and not is_placeholder(found[1]):
            advice = "write {} for the value" if abs(int(found[1])) <= 1 else "check its number"
            warn(f"{found[0]} names no list or column, and stays as it is written; {advice}")
    if variable := re.search(r"\$\{?(PARALLEL_(SEQ|JOBSLOT))\b", text):
        instead = "{#}" if variable[2] == "SEQ" else "{%}"
        warn(f"{variable[1]} is set only by GNU parallel; write {instead}")
    for found in re.finditer(r"\$\{?([A-Za-z_]\w*)\{\d*\}", text) if has_input else ():
        if found[1] not in os.environ and not re.search(rf"\b{found[1]}(=| in )", text):
            warn(f"in {show(found[0])}, the value follows the variable, and is no part of its name")
    if has_input and _OWN_BRACES.search(text):
        warn(
            "every {} is filled in, also one that is meant for find -exec or xargs -I; "
            "keep it with --literal, or write \\{} with --shell"
        )


def check_flag(text: str, placeholders: Sequence[str], warn: Warn) -> None:
    """For a flag whose braces may be its own."""
    for found in re.findall(r"(?<!\$)\{[^\W\d]\w*\}", text):
        if found not in placeholders:
            warn(f"{found} names no column, so it stays as it is in {show(text)}")


def check_operators(words: Sequence[str], warn: Warn) -> None:
    """For a command that no shell will read."""
    if len(words) == 1 and re.match(r"[\w./-]+ .*\{", words[0]):
        warn(f"{show(words[0])} is taken as a program's name; for a shell command, add --shell")
    names = [os.path.basename(word) for word in words]
    for at, word in enumerate(words):
        if names[at] in _READ_OPERATORS and (at == 0 or names[at] != "test"):
            return
        if not at or not _OPERATOR.fullmatch(word) or _TAKES_TEXT.fullmatch(words[at - 1]):
            continue
        last = next((name for name in reversed(names[:at]) if not name.startswith("-")), "")
        ends_exec = word == ";" and any(each.startswith(("-exec", "-ok")) for each in words[:at])
        if not (ends_exec or last in _TAKE_PATTERNS or names[0] == "tr"):
            remedy = "to have a shell read it, add --shell"
            warn(f"{show(word)} is passed to {show(words[0])} as an argument; {remedy}")
            return


class ShellCheck:
    """Looks for bash's syntax in scripts for /bin/sh. Nodes `elsewhere` may have another one."""

    def __init__(self, env: Mapping[str, str], elsewhere: bool, warn: Warn) -> None:
        from sexton.client import bashisms

        self._find = partial(bashisms.find, env=env, functions=bashisms.exported_functions(env))
        self._elsewhere = elsewhere
        self._warn = warn
        self._warned: set[str] = set()

    def check(self, script: str, where: str = "", remedy: str = "use --bash") -> None:
        if found := self._find(script):
            problem = f"{where}{found.what} is bash's, and /bin/sh is not bash here; {remedy}"
            if found.certain and not self._elsewhere:
                raise InputError(problem)
            if found.what not in self._warned:
                self._warned.add(found.what)
                self._warn(problem)


def check_script(
    words: Sequence[str], env: Mapping[str, str], cwd: str, must_run: bool, warn: Warn
) -> None:
    """Looks into the file that the command runs, if that is a script.

    With `must_run`, no job could succeed if this machine cannot start it.
    """
    is_read = len(words) > 1 and os.fsencode(os.path.basename(words[0])) in _SHELLS
    name, path = (words[1], "") if is_read else (words[0], env.get("PATH", os.defpath))
    file = find_program(os.fsencode(name), os.fsencode(path), os.fsencode(cwd))
    if file is None or not os.access(file, os.R_OK):
        return
    with open(file, "rb") as stream:
        start = stream.read(_SCRIPT_BYTES)
    first = start.partition(b"\n")[0]
    has_line = first.startswith(b"#!")
    if b"\0" in start:
        return
    if not is_read and (cause := missing_interpreter(file)):
        if must_run:
            raise InputError(f"cannot run {show(name)}: {cause}")
        warn(f"cannot run {show(name)} on this machine: {cause}")
    elif has_line and not is_read and set(re.split(rb"[\s/]", first)).isdisjoint(_SHELLS):
        return
    elif first.endswith(b"\r"):
        problem = f"{show(name)} has CRLF line ends, and a shell takes each CR as part of a word"
        warn(f"{problem}; convert it, as with dos2unix")
    elif not has_line and not is_read:
        remedy = "begin the file with #!/bin/bash"
        ShellCheck(env, True, warn).check(os.fsdecode(start), f"in {show(name)}, ", remedy)


def stdin_holds_input() -> bool:
    """Whether a pipe or a file was given as stdin, with something in it or on its way."""
    try:
        if sys.__stdin__ is None:
            return False
        status = os.fstat(0)
        if stat.S_ISREG(status.st_mode):
            return status.st_size > 0 and os.lseek(0, 0, os.SEEK_CUR) == 0
        if not (stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode)):
            return False
        # In this order, or a writer that writes and exits in between would be missed.
        is_piped = stat.S_ISFIFO(status.st_mode) and _has_sibling_writer()
        return is_piped or any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    except OSError:
        return False


def stdin_is_the_parents() -> bool:
    """Then it may be meant for the script that runs sexton. Only Linux tells."""
    return _is_stdin(f"/proc/{os.getppid()}/fd/0")


def _has_sibling_writer() -> bool:
    """The command before ours in a pipeline may not have written yet. Only Linux tells."""
    parent = os.getppid()
    with suppress(OSError), open(f"/proc/{parent}/task/{parent}/children") as children:
        return any(_is_stdin(f"/proc/{pid}/fd/1") for pid in children.read().split())
    return False


def _is_stdin(path: str) -> bool:
    with suppress(OSError):
        return os.path.samestat(os.stat(path), os.fstat(0))
    return False


def refuse_inherited(words: Iterable[str], command: str) -> None:
    for word in words:
        for found in _DESCRIPTOR.finditer(word) if "/fd/" in word else ():
            fd = int(found[1])
            # A script may open that number for itself.
            if fd > 2 and _is_inherited(fd) and not re.search(rf"\b{fd}[<>]", command):
                raise InputError(
                    f"{found[0]} is a descriptor of sexton's, as process substitution makes, and "
                    "no job can read it; save it to a file, put the <(...) in quotes with --bash, "
                    "or write :::: <(...) to take its lines as values"
                )


def refuse_stdin(words: Iterable[str], command: str) -> None:
    # With a pipe or a redirection, a script gives its programs a stdin of their own.
    found = next(filter(None, (_STDIN.search(word) for word in words if "/" in word)), None)
    if found and not re.search(r"[|<]", command) and stdin_holds_input():
        remedy = "save the input to a file, and name that"
        raise InputError(f"{found[0]} would be empty, as jobs do not get sexton's stdin; {remedy}")


def _is_inherited(fd: int) -> bool:
    with suppress(OSError):
        return os.get_inheritable(fd)
    return False
