"""Runs a stream of commands for the command line, which prints their output from files."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError
from contextlib import suppress
from typing import Any, NamedTuple

from sexton.client import results
from sexton.client.commands import Commands, Item
from sexton.client.connection import Connection
from sexton.client.following import follow
from sexton.client.job import Job
from sexton.client.transports.private import private_backend
from sexton.contain.channel import write_all
from sexton.contain.startup import say
from sexton.model.jobs import UNIT, Final, Outcome, OutputStream, Reason, State, Value
from sexton.model.nodes import ControllerSettings
from sexton.model.pilots import PilotSpec
from sexton.model.units import printable
from sexton.protocol.client import AddPilot, Drain, Explain, ListNodes, ShowJob

_PIECE_BYTES = 1 << 18
_LARGE_NODE = 128 * UNIT  # what is assumed of a node whose size is left to its engine


class Report(NamedTuple):
    """How one command ended."""

    ticket: Any  # as it was given to `submit`
    title: str
    state: State
    problem: str  # empty if it is done
    leftovers: int
    stdout: list[Value]
    stderr: list[Value]
    found: bool  # it was done before this run


class _RunLink(Connection):
    checks_keys = False  # a run's command may change under its key

    def warn(self, text: str) -> None:
        if not self.stall:  # or else the run is about to end, and to say why
            say(printable(text))


class _Reporting(Job[None]):
    def __init__(self, link: Connection, name: str, ticket: Any, report: Callable[[Report], None]):
        super().__init__(link, name, None, None)
        self._ticket = ticket
        self._report = report
        self._problem = ""
        self.followed = False
        self.final: Final | None = None

    def _conclude(self, final: Final, directory: str) -> None:
        if final.state != "done":
            self._problem = results.describe(final)
        assert self._link
        self.final = final if self.followed else None
        for name, _ in () if self._link.backend.durable else final.outcome.files():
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
        problem = (
            str(error).removeprefix(f"{self._title()} ").removeprefix("is ")
            if error
            else self._problem
        )
        if isinstance(error, BrokenExecutor):
            problem = "lost"  # `breakage` says why, once for all
        shown = Outcome() if self.followed else outcome
        streams = shown.output("stdout"), shown.output("stderr")
        leftovers = 0 if self._found else self.leftovers
        what = (self._ticket, self._title(), state, problem, leftovers)
        self._report(Report(*what, *streams, self._found))


class Batch:
    def __init__(
        self,
        commands: Commands,
        settings: ControllerSettings,
        state: str | None,
        pilot: PilotSpec | None,
    ) -> None:
        """Nothing starts yet."""
        self._pilot = pilot
        self._commands = commands
        self._settings = settings
        self._state = state
        self._follower: threading.Thread | None = None
        self._watcher: threading.Thread | None = None
        self.housekeeping_failed = False  # known once it is closed
        cpus = (settings.setup and settings.setup.cpus) or 0
        if pilot:
            cpus += pilot.most * pilot.nodes * (pilot.agent.cpus or _LARGE_NODE)
        self.at_once = max(1, cpus // commands.options.cpus)
        self.grace_s = commands.options.grace_s

    def start(self, report: Callable[[Report], None], output: tuple[int, int]) -> None:
        """`report` is called on another thread. A job that streams writes to `output`.

        Raises ValueError if no job could run.
        """
        self._report = report
        self._link = link = _RunLink(private_backend(self._settings, self._state, output))
        self._commands.send_to(link.backend.incoming, link.backend.blobs, link.backend.durable)
        is_followed = link.backend.durable or self._pilot
        self._output = (os.dup(output[0]), os.dup(output[1])) if is_followed else None
        if self._pilot:
            link.ask(AddPilot(self._pilot))
        if self._commands.has_needs and (why := link.ask(Explain(self._commands.options, None))):
            link.close(0)
            raise ValueError(f"each job {why}")
        try:
            for job_id in self._commands.options.after[-1:]:
                link.ask(ShowJob(job_id))
        except ValueError:
            link.close(0)
            raise
        # A run has no `undrain`, so the failure of an earlier run's script must not outlast it.
        for node in link.ask(ListNodes()) if link.backend.durable else ():
            if node["local"] and node["drained_by"] in ("prolog", "housekeeping"):
                link.ask(Drain(node["name"], None))
        setups = (self._settings.setup, self._pilot and self._pilot.agent)
        if any(setup and setup.housekeeping for setup in setups):
            self._watcher = threading.Thread(target=self._watch, args=[link.events()], daemon=True)
            self._watcher.start()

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

    def submit(self, item: Item, *, stream: bool) -> None:
        """Raises ValueError for a command that is too long, and RuntimeError once it is closed."""
        followed = stream and self._output is not None
        direct = stream and not followed and self._commands.options.nodes == 1
        submit, held = self._commands.submit(item, capture=not direct)
        job = _Reporting(self._link, submit.name, item, self._report)
        job._holds = held
        job.followed = followed
        self._link.submit(job, self._commands.context, submit)
        if followed:
            self._follower = threading.Thread(target=self._follow, args=[job], daemon=True)
            self._follower.start()

    def _follow(self, job: _Reporting) -> None:
        """Output that is kept, or is on another machine, is read back as it comes."""
        assert self._output
        fds: dict[OutputStream, int] = {"stdout": self._output[0], "stderr": self._output[1]}
        places = dict.fromkeys(fds, (0, 0))
        # Without a journal, a job that has ended is unknown. A pool's end is reported with its job.
        with suppress(CancelledError, Exception):
            for stream, data in follow(self._link.ask, job.id, places, wait=True):
                write_all(fds[stream], data)
        job.wait()
        for stream, (offset, attempt) in places.items() if job.final else ():
            assert job.final
            skip = offset if attempt == job.final.attempts else 0
            with suppress(OSError):
                for piece in self.read(job.final.outcome.output(stream)):
                    write_all(fds[stream], piece[skip:])
                    skip = max(0, skip - len(piece))

    def read(self, output: list[Value]) -> Iterator[bytes]:
        """A report's stdout or stderr, in pieces. It can be read once."""
        backend = self._link.backend
        for value in output:
            if isinstance(value, bytes):
                yield value
                continue
            path = f"{backend.blobs}/{value[0]}{'' if backend.durable else '.kept'}"
            # The file went with the directory if the controller was killed, which is reported.
            with suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
                if not backend.durable:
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
        if self._follower and not force:
            self._follower.join()
        if self._link.stall:
            self._link.fail(f"a job {self._link.stall}")
        self._link.close(0 if force else None)
        if self._follower:
            self._follower.join(1)
        if self._watcher:
            self._watcher.join()
        output, self._output = self._output, None
        for fd in output or ():
            os.close(fd)
