"""Runs a stream of commands for the command line, which prints their output from files."""

import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import BrokenExecutor
from contextlib import suppress
from typing import Any, NamedTuple

from sexton.client import options, outcomes
from sexton.client.context import Surroundings
from sexton.client.job import Job
from sexton.client.link import Link
from sexton.client.stack import Stack
from sexton.contain import capacity
from sexton.model import units
from sexton.model.jobs import UNIT, Command, Options, Outcome, Reason, State, Value
from sexton.model.messages import Final, Submit

_PIECE_BYTES = 1 << 18


class Report(NamedTuple):
    """How one command ended."""

    ticket: Any  # as it was given to `submit`
    title: str
    state: State
    problem: str  # empty if it is done
    leftovers: int
    stdout: Value
    stderr: Value


class _Reporting(Job[None]):
    def __init__(self, link: Link, name: str, ticket: Any, report: Callable[[Report], None]):
        super().__init__(link, name, None, None)
        self._ticket = ticket
        self._report = report
        self._problem = ""

    def _conclude(self, final: Final, directory: str) -> None:
        if final.state != "done":
            self._problem = outcomes.describe(final)
        for name in final.outcome.files():
            os.rename(f"{directory}/{name}", f"{directory}/{name}.kept")
        super()._conclude(final, directory)

    def _settle(
        self,
        state: State,
        reason: Reason | None,
        outcome: Outcome,
        result: Any,
        error: BaseException | None,
    ) -> None:
        super()._settle(state, reason, outcome, result, error)
        problem = str(error).removeprefix(f"{self._title()} is ") if error else self._problem
        if isinstance(error, BrokenExecutor):
            problem = "lost"  # `breakage` says why, once for all
        streams = outcome.stdout, outcome.stderr
        self._report(Report(self._ticket, self._title(), state, problem, self.leftovers, *streams))


class Batch:
    def __init__(self, cpus: str | None, given: Mapping[str, Any]) -> None:
        """Checks the settings, and raises ValueError. Nothing starts yet."""
        most = options.MOST_WORKERS
        offered = capacity.cpus() if cpus is None else units.count("-j", cpus, least=1, most=most)
        self._cpus = offered * UNIT
        self._options = options.combine(Options(), given, self._cpus)
        self._context = Surroundings().now()
        self.at_once = self._cpus // self._options.cpus
        self.grace_s = self._options.grace_s

    def check_program(self, program: str | None) -> None:
        """Raises ValueError for what would fail every job on this machine."""
        cwd = self._options.cwd or self._context.cwd
        if not os.path.isdir(cwd):
            cause = "is not a directory" if os.path.exists(cwd) else "does not exist"
            raise ValueError(f"cwd is {os.fsdecode(cwd)!r}, which {cause}")
        if program is None:
            return
        path = (self._context.env | dict(self._options.env)).get(b"PATH", os.defpath.encode())
        folders = [b""] if "/" in program else path.split(b":")
        candidates = [os.path.join(cwd, folder, os.fsencode(program)) for folder in folders]
        files = list(filter(os.path.isfile, candidates))
        if not any(os.access(file, os.X_OK) for file in files):
            cause = "no such file" if "/" in program else "it is not on PATH"
            hint = "; for a shell command, add --shell" if " " in program else ""
            raise ValueError(
                f"cannot run {program!r}: {'it is not executable' if files else cause}{hint}"
            )

    def start(self, report: Callable[[Report], None], output: tuple[int, int]) -> None:
        """`report` is called on another thread. Commands that are not captured get `output`."""
        self._report = report
        self._link = Link(Stack(self._cpus, output))

    def submit(self, argv: list[str], name: str, ticket: Any, *, capture: bool) -> None:
        """Raises ValueError for a command that is too long, and RuntimeError once it is closed."""
        words = list(map(os.fsencode, argv))
        name = self._options.name or options.short_name(name)
        options.check_size(name, words)
        job = _Reporting(self._link, name, ticket, self._report)
        self._link.submit(job, self._context, Submit(Command(words, None, capture), self._options))

    def read(self, output: Value) -> Iterator[bytes]:
        """A report's stdout or stderr, in pieces. It can be read once."""
        if isinstance(output, bytes):
            yield output
            return
        path = f"{self._link.directory}/{output[0]}.kept"
        # The file went with the directory if the controller was killed, which is reported.
        with suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
            os.unlink(path)
            while piece := file.read(_PIECE_BYTES):
                yield piece

    def cancel(self) -> None:
        """Safe in a signal handler."""
        self._link.stop("cancel", None)

    def kill(self) -> None:
        """Safe in a signal handler."""
        self._link.stop("kill", None)

    def breakage(self) -> str | None:
        """Why the pool cannot go on, if so."""
        try:
            self._link.check()
        except RuntimeError as error:
            return str(error) if isinstance(error, BrokenExecutor) else None
        return None

    def stalled(self) -> bool:
        return self._link.stalled()

    def close(self, *, force: bool) -> None:
        self._link.close(0 if force else None)
