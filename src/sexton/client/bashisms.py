"""Finds what a script asks of bash, and this machine's /bin/sh would refuse or take otherwise.

Shells differ, so each feature has a probe: fixed text that succeeds where it works as in bash.
No part of a user's script is ever run here.
"""

import os
import re
import shutil
import subprocess
import sys
import warnings
from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple

from sexton.client.shell import Simple, Syntax, outline

ShellVariables = Mapping[str, str]


class Bashism(NamedTuple):
    what: str  # as in "... is bash's"
    probe: str
    certain: bool = True  # nobody could mean what /bin/sh makes of it


def _table(*rows: tuple[str, str, str]) -> list[tuple[str, Bashism]]:
    return [(f"(?s){pattern}", Bashism(what, probe)) for pattern, what, probe in rows]


# Matched against the start of each of `Syntax.constructs`.
_CONSTRUCTS = _table(
    (r"&>", "the redirection &>", '[ -z "$(echo x &>/dev/null; wait)" ]'),
    (r">&[^\d$`\"'-]", "the redirection >&FILE", ": >&/dev/null"),
    (r"\|&", "the pipe |&", ": |& :"),
    (r"<<<", "the here-string <<<", ": <<<x"),
    (r"[<>]\(", "process substitution, as in <(...),", ": <(:)"),
    (r";;?&", "the end of a case, ;& or ;;&,", "case x in x) ;& y) ;;& esac"),
    (r"=\(", "an array", "x=(1)"),
    (r"\$'", "the quoting $'...'", "[ $'x' = x ]"),
    (r"\$\(<[^\s<(]*\s*[^\s;|&]*\s*\)\Z", "$(<FILE)", "[ $(echo x | echo $(</dev/stdin)) = x ]"),
    (r"\$\[(?!\^|\w-\w)", "the arithmetic $[...]", "[ $[1] = 1 ]"),
    (r"\(\((?!\s*[\w./-]+\s+[\w\"'$./]).*\)\)\Z", "the arithmetic ((...))", "((1))"),
    (r"\$\(\(.*\*\*", "the operator **", ": $((1**1))"),
    (r"\$\(\(.*(\+\+|[a-z]--\s*\)|\(\s*--[a-z])", "counting by ++ or --", "x=1; : $((x++))"),
    (r"\$\(\(.*\b\d+#", "a number with a base, such as 10#08,", ": $((10#1))"),
    (r"\$\{[#!]?\w+\[", "an array", "x=(1)"),
    (r"\$\{!\w", "the expansion ${!NAME}", "x=y; : ${!x}"),
    (r"\$\{(\w+|[@*])/", "the expansion ${NAME/OLD/NEW}", "x=y; : ${x/y/z}"),
    (r"\$\{(\w+|[@*]):[^-=?+]", "the expansion ${NAME:START}", "x=y; : ${x:0}"),
    (r"\$\{\w+[,^]", "the expansion ${NAME^^} or ${NAME,,}", "x=y; : ${x^^}"),
    (r"\$\{\w+@", "the expansion ${NAME@Q}", "x=y; : ${x@Q}"),
)
# Matched against the start of each simple command.
_USES = _table(
    (r"echo (-n )?-n?[eE][neE]*( |\Z)", "echo -e", '[ -z "$(echo -e)" ]'),
    (r"(\[|test) .* == ", "the comparison ==", "[ x == x ]"),
    (r"(\[|test) (! )?-v \w+( \])?\Z", "the test -v", "[ -v PWD ]"),
    (r"set .*o pipefail", "set -o pipefail", "set -o pipefail"),
    (r"export -f", "export -f", "f() { :; }; export -f f"),
    (r"printf -v", "printf -v", "printf -v x y"),
    (r"printf ('[^']*|\"[^\"]*|)(?<!%)%q", "printf %q", "printf %q x"),
    (r"printf ('[^']*|\"[^\"]*)(?<!\\)\\x[\da-fA-F]", "printf's \\x", "[ $(printf '\\x41') = A ]"),
    (r"read (-r )?-r?[adnNstu]", "this option of read", "echo x | read -n 1 x"),
    (r"local -[aAinr]", "this option of local", "f() { local -i x; }; f"),
    (r"wait -n", "wait -n", ": & wait -n"),
    (r"type -[aptP]", "this option of type", "[ $(type -t cd) = builtin ]"),
    (r"exec -[acl]", "this option of exec", "(exec -a sh /bin/sh -c :)"),
    (r"trap .* (ERR|DEBUG|RETURN)\b", "trap ERR", "trap : ERR"),
    (r"trap .* SIG[A-Z]+\d?\Z|kill -(s )?SIG", "a signal's name with SIG", "trap : SIGHUP"),
)
_COMMANDS = (
    "[[", "builtin", "caller", "compgen", "coproc", "declare", "dirs", "disown", "function", "let",
    "mapfile", "popd", "pushd", "readarray", "select", "shopt", "source", "time", "typeset",
)  # fmt: skip
_VARIABLES = (
    "BASHPID", "BASH_REMATCH", "BASH_SOURCE", "EPOCHREALTIME", "EPOCHSECONDS", "EUID", "FUNCNAME",
    "HOSTNAME", "HOSTTYPE", "LINENO", "MACHTYPE", "OSTYPE", "PIPESTATUS", "RANDOM", "SECONDS",
    "SRANDOM", "UID",
)  # fmt: skip
_VARIABLE = re.compile(rf"\b({'|'.join(_VARIABLES)})\b(?!:?[-=+?](?!.*\)\)\Z))")
_BRACES = re.compile(r"\{([^{}]*,[^{}]*|(-?\d+\.\.-?\d+|[a-zA-Z]\.\.[a-zA-Z])(\.\.-?\d+)?)\}")
# Other programs may read braces themselves, as grep, curl and many a glob do.
_READ_NO_BRACES = (
    "cat", "cd", "chmod", "chown", "cmp", "cp", "diff", "du", "echo", "for", "gzip", "head", "ln",
    "ls", "mkdir", "mv", "paste", "printf", "rm", "rmdir", "sort", "tail", "tar", "tee", "touch",
    "wc",
)  # fmt: skip
_IS_BASH = '[ -n "$BASH_VERSION" ]'
# A script with none of these needs no closer look, which takes a hundred times as long.
_SIGNS = re.compile(r"&>|>&[^12]|[|;]&|<<<|[<>=(]\(|\(<|\$['\[{]|[+\]]=|==|\[[\[^]|\{.*(,|\.\.)")
_WORDS = frozenset(
    (*_COMMANDS, *_VARIABLES, "pipefail", "export", "printf", "read", "local", "wait", "type",
     "exec", "trap", "kill", "-v", "-e", "-E", "-ne", "-en", "-nE")
)  # fmt: skip
_WORD = re.compile(r"[\w-]+")


def exported_functions(env: ShellVariables) -> frozenset[str]:
    found = (re.fullmatch(r"BASH_FUNC_(.+)(%%|\(\))", name) for name in env)
    return frozenset(each[1] for each in found if each)


def find(
    script: str, env: ShellVariables, functions: frozenset[str] = frozenset()
) -> Bashism | None:
    """The first that is certain, or else the first. `functions` are those that bash exported."""
    words = _WORD.findall(script)
    if _WORDS.isdisjoint(words) and functions.isdisjoint(words) and not _SIGNS.search(script):
        return None
    if "BASH_VERSION" in words:  # it tells shells apart by itself
        return None
    try:
        syntax = outline(script)
    except RecursionError:
        return None
    found = [each for each in _all(script, syntax, env, functions) if not _works(each.probe)]
    return max(found, key=lambda each: each.certain, default=None)


def warn(what: str, script: str) -> None:
    """For the text of a hook or of `Pool.command`, where a list is the way to ask for bash."""
    if not (found := find(script, os.environ)):
        return
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("sexton."):
        frame, level = frame.f_back, level + 1
    text = f"{found.what} is bash's, but {what} is run by /bin/sh; run it with bash -c"
    warnings.warn(text, RuntimeWarning, stacklevel=level)


@cache
def _works(probe: str) -> bool:
    """By its output, as the status is lost to a program that ignores SIGCHLD."""
    try:
        done = subprocess.run(
            ["/bin/sh", "-c", f"{probe} && echo works"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env={"PATH": os.defpath},
            cwd="/",
        )
    except OSError:
        return True
    return done.stdout.endswith(b"works\n")


def _all(
    script: str, syntax: Syntax, env: ShellVariables, functions: frozenset[str]
) -> Iterator[Bashism]:
    # A file that the script reads may define any name.
    is_whole = not any(each.name in (".", "eval") for each in syntax.commands)
    for text in syntax.constructs:
        yield from (bashism for pattern, bashism in _CONSTRUCTS if re.match(pattern, text))
        in_arithmetic = text.startswith("$((")
        found = _VARIABLE.search(text) if in_arithmetic else _VARIABLE.match(text.lstrip("${"))
        if found and found[1] not in env and not _is_set(found[1], script):
            name = found[1]
            yield Bashism(f"the variable ${name}", f'{_IS_BASH} || [ -n "${name}" ]', is_whole)
    defined = {each.name for each in syntax.commands if each.end == "(" and len(each.words) == 1}
    for command in syntax.commands:
        yield from _in_words(command)
        name = command.name
        if name in defined - {"[["}:
            continue
        # `source x || . x` is ready for either shell.
        has_fallback = command.end == "||" and name not in ("[[", "[", "test", "let", "echo")
        text = " ".join(word.text for word in command.words)
        for pattern, bashism in _USES:
            if re.match(pattern, text):
                yield bashism._replace(certain=not has_fallback)
        if name in _COMMANDS or name in functions:
            is_program = shutil.which(name, path=env.get("PATH", os.defpath))
            if name in functions:
                yield Bashism(f"the exported function {name}", _IS_BASH, not is_program)
            elif not is_program:
                what = "the test [[ ... ]]" if name == "[[" else f"the command {name}"
                yield Bashism(what, f"command -v '{name}'", not has_fallback)


def _in_words(command: Simple) -> Iterator[Bashism]:
    if command.words and re.match(r"\w+(\[.*\]\+?|\+)=", command.words[0].bare):
        yield Bashism("an assignment with += or to an array", "x+=1")
    if command.name in ("case", "[["):
        return
    is_plain = command.name in _READ_NO_BRACES
    for word in command.words:
        if found := _BRACES.search(word.bare):
            is_data = ":" in found[1] or "=" in found[1]  # such as JSON
            what = f"brace expansion, as in {'{1..3}' if found[2] else '{a,b}'},"
            yield Bashism(what, "set -- {a,b}; [ $# = 2 ]", is_plain and not is_data)
        if is_plain and re.search(r"\[\^.+\]", word.bare):
            yield Bashism("the pattern [^...]", "case x in [^y]) ;; *) false;; esac", False)


def _is_set(name: str, script: str) -> bool:
    return bool(re.search(rf"\b{name}:?=|\b(for|read|getopts)\b[^;&|\n$]*\b{name}\b", script))
