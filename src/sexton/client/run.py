"""Runs a stream of commands for the command line, which prints their output from files."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError
from contextlib import suppress
from typing import Any, NamedTuple

from sexton.client import results
from sexton.client.commands import CommandInput, SubmitMaker
from sexton.client.connection import Connection
from sexton.client.job import Job
from sexton.client.transports.private import start_private
from sexton.client.uploads import Uploader
from sexton.contain import shortage
from sexton.contain.channel import write_all
from sexton.contain.startup import say
from sexton.model.jobs import UNIT, Final, Outcome, OutputStream, Reason, State, Value
from sexton.model.nodes import ControllerSettings
from sexton.model.pilots import PilotSpec
from sexton.model.results import read as read_results
from sexton.model.units import printable
from sexton.protocol import client as cp
from sexton.store.client_store import ClientStore

_LARGE_NODE = 128 * UNIT  # what is assumed of a node whose size is left to its engine


class CommandReport(NamedTuple):
    """How one command ended."""

    item: Any  # as it was given to `submit`
    title: str
    state: State
    problem: str  # empty if it is done
    leftovers: int
    stdout: list[Value]
    stderr: list[Value]
    found: bool  # it was done before this run
    row: dict[str, Any]  # for a table of results, with the names of a job's JSON
    results_error: str


class _RunConnection(Connection):
    checks_keys = False  # a run's command may change under its key

    def _warn(self, text: str) -> None:
        if not self.session.stall:  # or else the run is about to end, and to say why
            say(printable(text))


class _ReportingJob(Job[None]):
    final: Final | None = None
    _outcome = Outcome()

    def __init__(
        self, connection: Connection, name: str, holds: object, report: Callable[[Any], None]
    ) -> None:
        super().__init__(connection, "", name, None, holds)
        self._report = report

    def _on_final(self, final: Final, store: ClientStore) -> None:
        self._problem = "" if final.state == "done" else results.describe(final)
        try:
            store.keep_output(final.outcome)
        except OSError as error:
            self._problem = f"{self._problem or 'it succeeded'}, but its output is lost: {error}"
            final = Final(final.job, "failed", "lost", final.attempts, Outcome())
        self.final = final
        super()._on_final(final, store)

    def _set_final(
        self,
        state: State,
        reason: Reason | None,
        error: BaseException | None = None,
        outcome: Outcome | None = None,
        result: Any = None,
    ) -> None:
        super()._set_final(state, reason, error, outcome, result)
        self._outcome = outcome or self._outcome
        self._report(self)

    def report(self, item: Any, with_output: bool) -> CommandReport:
        # Where the pool is broken, `breakage` says why, once for all its jobs.
        problem = "lost" if isinstance(self._exception, BrokenExecutor) else self._problem
        outcome = self._outcome if with_output else Outcome()
        found = self._found
        leftovers = 0 if found else self.leftovers
        output = outcome.output("stdout"), outcome.output("stderr")
        code, (values, error) = self._outcome.returncode, read_results(self._outcome)
        row = {
            "id": self._id,
            "state": self.state,
            "reason": self.reason,
            "exit_code": code if code is not None and code >= 0 else None,
            "attempts": self.attempts,
            "wall_time": self.wall_time,
            "cpu_time": self.cpu_time,
            "peak_memory": self.peak_memory,
            "results": values,
        }
        what = item, self._title(), self.state, problem, leftovers
        return CommandReport(*what, *output, found, row, error)


class CommandPool:
    def __init__(
        self,
        maker: SubmitMaker,
        settings: ControllerSettings,
        state: str | None,
        pilot: PilotSpec | None,
        check: Callable[[Callable[[cp.Query], Any]], None],
        report: Callable[[CommandReport], None],
        output: tuple[int, int],
    ) -> None:
        """`report` is called on another thread. A job that streams writes to `output`.

        `check` may ask the new controller, and raises if the jobs cannot run.
        """
        cpus = (settings.setup and settings.setup.cpus) or 0
        if pilot:
            cpus += pilot.most * pilot.nodes * (pilot.agent.cpus or _LARGE_NODE)
        self.cpus = cpus
        self.grace_s = maker.options.grace_s
        self.housekeeping_failed = False  # known once it is closed
        self._maker = maker
        self._report = report
        transport = start_private(settings, state, output)
        self._connection = connection = _RunConnection(transport)
        self._uploader = Uploader(transport.store)
        self.read = transport.store.take_output  # a report's stdout or stderr, once
        self.stop = connection.stop  # safe in a signal handler
        self.together = connection.together
        self.is_stalled = connection.session.is_stalled
        is_followed = transport.has_journal or pilot
        self._output = (os.dup(output[0]), os.dup(output[1])) if is_followed else None
        self._follower: threading.Thread | None = None
        self._watcher: threading.Thread | None = None
        if pilot:
            connection.ask(cp.AddPilot(pilot))
        try:
            check(connection.ask)
        except BaseException:
            connection.close(0)
            raise
        # A run has no `undrain`, so the failure of an earlier run's script must not outlast it.
        for node in connection.ask(cp.ListNodes()) if transport.has_journal else ():
            if node["local"] and node["drained_by"] in ("prolog", "housekeeping"):
                connection.ask(cp.Drain(node["name"], None))
        if any(setup and setup.housekeeping for setup in (settings.setup, pilot and pilot.agent)):
            self._watcher = start_thread(self._watch, connection.events())

    def _watch(self, events: Iterator[dict[str, Any]]) -> None:
        """Housekeeping ends after its job, and the last one while the pool is closing."""
        stuck = set()
        for event in events:
            if event["type"] == "stuck":
                stuck.add((event["attempt"], event["node"]))
            elif event["type"] == "cleaned":
                stuck.discard((event["attempt"], event["node"]))
                self.housekeeping_failed |= "error" in event
        self.housekeeping_failed |= bool(stuck)

    def submit(self, item: CommandInput, *, stream: bool) -> None:
        """Raises ValueError for a command that is too long, and RuntimeError once it is closed."""
        followed = stream and self._output is not None
        direct = stream and not followed and self._maker.options.nodes == 1
        submit, held = self._maker.make(item, self._uploader, capture=not direct)

        def report(job: _ReportingJob) -> None:
            self._report(job.report(item, with_output=not followed))

        job = _ReportingJob(self._connection, submit.name, held, report)
        self._connection.submit(job, self._maker.context, submit)
        if followed:
            self._follower = start_thread(self._follow, job)

    def _follow(self, job: _ReportingJob) -> None:
        """Output that is kept, or is on another machine, is read back as it comes."""
        from sexton.client.blocking import follow_output

        assert self._output
        fds: dict[OutputStream, int] = {"stdout": self._output[0], "stderr": self._output[1]}
        places = dict.fromkeys(fds, (0, 0))
        # Without a journal, a job that has ended is unknown. A pool's end is reported with its job.
        with suppress(CancelledError, Exception):
            for stream, data in follow_output(self._connection.ask, job.id, places, wait=True):
                write_all(fds[stream], data)
        job.wait()
        if job.final is None:
            return
        for stream, (offset, attempt) in places.items():
            skip = offset if attempt == job.final.attempts else 0
            with suppress(OSError):
                for piece in self.read(job.final.outcome.output(stream)):
                    write_all(fds[stream], piece[skip:])
                    skip = max(0, skip - len(piece))

    def breakage(self) -> str | None:
        """Why the pool cannot go on, if so."""
        return self._connection.broken and self._connection.broken.message

    def close(self, *, force: bool) -> None:
        if self._follower and not force:
            self._follower.join()
        if stall := self._connection.session.stall:
            self._connection.fail(f"a job {stall}")
        self._connection.close(0 if force else None)
        if self._follower:
            self._follower.join(1)
        if self._watcher:
            self._watcher.join()
        output, self._output = self._output, None
        for fd in output or ():
            os.close(fd)


def start_thread(target: Callable[..., object], *args: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, daemon=True)
    shortage.start_thread(thread)
    return thread
