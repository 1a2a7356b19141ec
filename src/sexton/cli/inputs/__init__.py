"""Turns the words and flags of `run` and `submit` into a lazy stream of commands.

Whatever can be known beforehand is checked by `plan`, before any job starts. Only a pipe can fail
later. No source is held in memory, but for the lists that a product repeats.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cache
from itertools import count, islice
from math import prod
from typing import Any, NamedTuple

from sexton.cli.output import status

from . import pitfalls
from .lists import Lists, split
from .sources import InputError, InputSource, show
from .template import Item, ShellName, Template, script_item

__all__ = ["InputError", "Item", "Plan", "plan"]

# Whoever has typed no value by then may not know that any is wanted.
_TYPING_S = 2.0

_ItemStream = Iterator[Item]


class Plan(NamedTuple):
    items: _ItemStream
    total: int | None  # None for a pipe
    program: str | None  # argv[0], when every job shares it and it is not /bin/sh
    typed: bool = False  # the input comes from a terminal
    once: bool = False  # there is no input
    check_stdin: Callable[[], None] | None = None
    template: Template | None = None
    # Reads all the items once more, before `items` is read. A pipe has none.
    preview: Callable[[], _ItemStream] | None = None
    numbers: tuple[int, int] | None = None  # of a range: the first, and how many digits each has
    files: Sequence[os.stat_result] = ()  # that it reads

    def placeholders_in(self, word: str) -> list[str]:
        """Those of a flag's value that are filled in."""
        assert self.template
        is_unfilled = self.once and self.template.used_by(word)
        return [] if is_unfilled else self.template.placeholders_in(word)

    def warn_of_ignored_input(self) -> None:
        """Call it at the end, by when a slow pipe may have written."""
        if self.check_stdin:
            self.check_stdin()


def plan(
    words: Sequence[str],
    *,
    shell: bool,
    table: str | None,
    span: str | None,
    file: str | None,
    null: bool,
    bash: bool = False,
    literal: bool = False,
    comment: str | None = None,
    env: Mapping[str, str] | None = None,
    cwd: str | None = None,
    elsewhere: bool = False,
    flags: Sequence[str] = (),
    name: str | None = None,
) -> Plan:
    """Choose the source and check it. `span` is --range, and `null` is -0.

    `env`, `cwd` and `name` are the flags of those names, and may hold braces of their own. `flags`
    are the values of the others that take placeholders. With `elsewhere`, other machines may run
    the jobs.
    """
    command, lists = split(words)
    files = [each for each in lists if each[0].startswith("::::")]
    given = {
        lists[0][0] if lists else ":::": bool(lists),
        "--range": span is not None,
        "--table": table is not None,
        "--file": file is not None,
        "-0": null and not files,
    }
    chosen = [flag for flag in given if given[flag]]
    if len(chosen) > 1:
        raise InputError(f"{' and '.join(chosen)} are different sources of input; give only one")
    if comment is not None and (table is None or not comment.strip()):
        raise InputError("--comment needs --table, and the text with which its comments begin")
    if file is not None and command:
        raise InputError(
            f"--file holds whole commands, but {show(' '.join(command))} was given too; "
            "drop it, or drop --file and send the values to stdin"
        )
    if file is None and not "".join(command).strip():
        raise InputError(
            "no command was given; put one after --, as in: -- gzip {} ::: *.txt, "
            "or give whole commands with --file"
        )
    arguments = [word for each in (command, *lists) if each not in files for word in each]
    pitfalls.refuse_inherited([*arguments, *(env or {}).values()], " ".join(command))
    pitfalls.refuse_stdin(arguments, " ".join(command))
    chosen_shell: ShellName | None = "bash" if bash else "/bin/sh" if shell else None
    planner = _Planner(command, chosen_shell, literal, env or {}, cwd or ".", elsewhere)
    planner.add_flags(flags, name)
    try:
        if file is not None:
            planned = planner.from_file(file)
        elif lists:
            planned = planner.from_lists(lists, null)
        elif span is not None:
            planned = _from_range(planner.template(), span)
        elif table is not None:
            planned = planner.from_table(table, comment)
        else:
            planned = planner.from_stdin(null)
        planner.check()
    except BaseException:
        planner.files.close()
        raise
    return planner.finish(planned)


class _Planner:
    def __init__(
        self,
        command: list[str],
        shell: ShellName | None,
        literal: bool,
        env: Mapping[str, str],
        cwd: str,
        elsewhere: bool,
    ) -> None:
        self._command = command
        self._shell = shell
        self._literal = literal
        self._flags: Sequence[str] = ()
        self._to_job = [*env.values(), cwd]  # with these, a job gets a value that is no argument
        self._texts = self._to_job
        self._statuses: list[os.stat_result] = []
        self._env = {**os.environ, **env}
        self._cwd = cwd
        self._elsewhere = elsewhere
        self._warn = cache(status.warn)  # a regular file is read twice
        self._reads_stdin = False
        self._template: Template | None = None
        self.files = ExitStack()

    def add_flags(self, flags: Sequence[str], name: str | None) -> None:
        self._flags, self._texts = flags, [*self._to_job, name or ""]

    def template(self, **rows: Any) -> Template:
        """`rows` are the keywords with which `Template` is told what each row holds."""
        self._template = Template(self._command, self._shell, literal=self._literal, **rows)
        return self._template

    def check(self) -> None:
        """Looks for pitfalls in the command, once its source is known."""
        template, command, warn = self._template, self._command, self._warn
        if template is None:
            return
        if self._shell == "/bin/sh" and template.script:
            pitfalls.ShellCheck(self._env, self._elsewhere, warn).check(template.script)
        if not self._literal:
            has_input = template.has_placeholder or pitfalls.stdin_holds_input()
            pitfalls.check_braces(command, template.is_placeholder, has_input, warn)
        for text in self._texts if template.source and not self._literal else ():
            pitfalls.check_flag(text, template.placeholders_in(text), warn)
        if self._shell is None:
            pitfalls.check_operators(command, warn)
        words = " ".join(command).split() if self._shell else command
        must_run = not (self._shell or self._elsewhere)
        pitfalls.check_script(words, self._env, self._cwd, must_run, warn)

    def from_lists(self, given: list[list[str]], null: bool) -> Plan:
        lists = Lists(given, null, self._open, self._warn)
        template = self.template(width=lists.width, numbered=True)
        if lists.files:
            return _stream(lists.files, lambda: _fill(template, lists.rows()), template.program)
        groups = lists.groups()
        total = prod(map(len, groups))
        if total:
            # The product may be vast, so try each value once, and then the longest together.
            for index in range(max(map(len, groups))):
                template.fill(1, sum((rows[index % len(rows)] for rows in groups), ()))
            longest = (max(rows, key=lambda row: sum(map(len, row))) for rows in groups)
            template.fill(total, sum(longest, ()))
        return _repeatable(lambda: _fill(template, lists.rows()), total, template.program)

    def from_stdin(self, null: bool) -> Plan:
        template = self.template(append=null)
        if not template.has_placeholder and (
            any(map(template.used_by, self._flags))
            or (any(map(template.used_by, self._texts)) and pitfalls.stdin_holds_input())
        ):
            template = self.template()
        if not template.has_placeholder:
            template.names = []
            item = template.fill(1, ())
            only = [item._replace(tag=item.name)]
            return _repeatable(lambda: iter(only), 1, template.program)._replace(once=True)
        source = self._open("-")
        remedy = "add --literal if the braces are the command's own"

        def read() -> _ItemStream:
            if source.typed and not source.is_ready_within(_TYPING_S):
                self._warn(f"reading values from the terminal, until Ctrl-D; {remedy}")
            item = None
            for item in _fill(template, zip(source.records() if null else source.values())):
                yield item
            if item is None and not null:
                self._warn(f"nothing ran, as stdin held no values for the placeholder; {remedy}")

        return _stream([source], read, template.program)

    def from_file(self, path: str) -> Plan:
        source, shell = self._open(path), self._shell or "/bin/sh"
        check = pitfalls.ShellCheck(self._env, self._elsewhere, self._warn).check
        checked, of_flags = 0, Template(["{}"], None, literal=self._literal, numbered=True)

        def read() -> _ItemStream:
            nonlocal checked
            for position, (line, script) in enumerate(source.commands(), 1):
                if shell == "/bin/sh" and line > checked:
                    check(script, f"{source.name}, line {line}: ")
                    checked = line
                yield script_item(position, script, shell, of_flags)

        return _stream([source], read, None)._replace(template=of_flags)

    def from_table(self, path: str, comment: str | None) -> Plan:
        from .table import Table  # only a table pays for importing csv

        source = self._open(path)
        words, texts = ([], []) if self._literal else ([*self._command, *self._flags], self._texts)
        table = Table(source, words, comment, self._warn, texts)
        columns = table.columns
        rows: dict[str, Any] = {"width": len(columns), "numbered": True, "column": table.find}
        rows |= {"columns": columns, "source": source.name}
        template = self.template(**rows, append=False)
        if not template.has_placeholder and not any(map(template.used_by, self._to_job)):
            template = self.template(**rows)
        used = [at + 1 for word in (*self._flags, *self._texts) for at in template.used_by(word)]

        def read() -> _ItemStream:
            for position, row in enumerate(table.rows(max([template.needs, *used])), 1):
                yield template.fill(position, *row)

        return _stream([source], read, template.program)

    def finish(self, planned: Plan) -> Plan:
        def items() -> _ItemStream:
            with self.files:
                yield from planned.items

        def check_stdin() -> None:
            # With another source, GNU parallel ignores it too, and a loop around us may own it.
            if self._reads_stdin or (not planned.once and pitfalls.stdin_is_the_parents()):
                return
            if pitfalls.stdin_holds_input():
                remedy = "write {} in the command" if planned.once else "give no other source"
                self._warn(
                    f"stdin is ignored, and no job gets it; {remedy} to take its lines as values, "
                    "or add </dev/null"
                )

        check_stdin()
        program = "bash" if self._shell == "bash" else planned.program
        template = planned.template or self._template
        planned = planned._replace(template=template, files=self._statuses)
        return planned._replace(items=items(), program=program, check_stdin=check_stdin)

    def _open(self, path: str) -> InputSource:
        source = self.files.enter_context(closing(InputSource(path)))
        if source.is_stdin and self._reads_stdin:
            raise InputError("stdin is named twice, but can be read only once; save it to a file")
        self._reads_stdin |= source.is_stdin
        self._statuses.append(source.status)
        return source


def _stream(files: list[InputSource], read: Callable[[], _ItemStream], program: str | None) -> Plan:
    """Read a regular file twice, first to check and count it, and a pipe once, on demand."""
    if not all(each.regular for each in files):
        return Plan(read(), None, program, any(each.typed for each in files))
    total = sum(1 for _ in read())
    # The bound keeps out lines that the jobs themselves append.
    return _repeatable(lambda: islice(read(), total), total, program)


def _repeatable(read: Callable[[], _ItemStream], total: int, program: str | None) -> Plan:
    return Plan(read(), total, program, preview=read)


def _fill(template: Template, rows: Iterable[Sequence[str]]) -> _ItemStream:
    return map(template.fill, count(1), rows)


def _from_range(template: Template, span: str) -> Plan:
    # Python refuses to convert integers much longer than this.
    match = re.fullmatch(r"(-?[0-9]{1,4000})-(-?[0-9]{1,4000})", span.strip())
    if not match:
        raise InputError(f"--range {show(span)} is not two whole numbers; write it like 1-100")
    ends = match.groups()
    if any(end.startswith("-") for end in ends):
        raise InputError(f"--range {show(span)} has a negative number; start at 0 or above")
    first, last = map(int, ends)
    if first > last:
        raise InputError(f"--range {show(span)} runs backwards; put the smaller number first")
    digits = max(len(end) if end.startswith("0") else 0 for end in ends)

    def read() -> _ItemStream:
        return _fill(template, ((str(each).zfill(digits),) for each in range(first, last + 1)))

    return _repeatable(read, last - first + 1, template.program)._replace(numbers=(first, digits))
