"""`sexton run`: commands in the foreground, on a private pool."""

import os
import select
import signal
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from contextlib import suppress
from functools import partial
from itertools import chain
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

import click

from sexton.cli import flags, submitting
from sexton.cli.feeder import Feeder
from sexton.cli.inputs import InputError
from sexton.cli.output import printer, status
from sexton.cli.output.status import say
from sexton.cli.output.summary import Summary
from sexton.cli.preparing import Preparation
from sexton.client import node_options
from sexton.client.blocking import Ask
from sexton.client.run import CommandPool, CommandReport, start_thread
from sexton.contain import capacity, shortage
from sexton.model import units
from sexton.model.jobs import DEFAULT_GRACE_S
from sexton.model.nodes import ControllerSettings
from sexton.model.pilots import PilotSpec
from sexton.model.time_limits import deadlines
from sexton.protocol.client import ShowJob

if TYPE_CHECKING:
    from sexton.cli.output.progress import Bar
    from sexton.cli.results_file import ResultsFile

# How many jobs, beyond those that run, may be submitted and not yet printed.
_AHEAD = 256
_AHEAD_IN_ORDER = 4096
_AHEAD_BY_PRIORITY = 100_000
_TICK_S = 0.1
_STALLED_S = 1.0
# How long a run that was told to end waits for whoever reads its output.
_LINGER_S = 1.0
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_OF_EARLIER_JOBS = ("key", "after", "after_any", "after_each")
_FOR_AGENTS = ("prolog", "housekeeping", "hook_timeout", "containment")

_StartPool = Callable[..., CommandPool]


@click.command("run", cls=submitting.AdvisingCommand)
@click.option(
    "-j", "--jobs", metavar="N", help="CPUs to use, or 50%, +2, -1.  [default: all allowed]"
)
@click.option("--keep-order", "-k", is_flag=True, help="Print output in the order of the input.")
@click.option("--tag", is_flag=True, help="Begin each line of output with its job's values.")
@click.option("--results", metavar="FILE", help="Write a CSV table with a row for each input.")
@click.option("--state", metavar="DIR", help="Keep a journal, and run only what is not done.")
@click.option("--offer", metavar="NAME=N", multiple=True, help="Offer memory, gpus or a resource.")
@click.option(
    "--shared", metavar="NAME=N", multiple=True, help="A resource that is on no one node."
)
@click.option(
    "--pilot",
    metavar="ENGINE",
    help="Run on slurm, gridengine, ray or ssh, or in the allocation that is `here`. "
    "With -j, this machine runs jobs too.",
)
@flags.pilot_flags("pilot-")
@flags.agent_flags
@flags.job_flags
def run_command(
    jobs: str | None,
    keep_order: bool,
    tag: bool,
    results: str | None,
    state: str | None,
    offer: tuple[str, ...],
    shared: tuple[str, ...],
    pilot: str | None,
    dry_run: bool,
    **job_flags: Any,
) -> int:
    """Run a command once for each input, in parallel.

    In the command, {} is the value, {.} the value without its extension, {/} its base name, {//}
    its directory, {/.} its base name without extension, {#} the job's position and {%} its slot.
    Values follow :::, or are the lines of files after ::::, and :::+ or ::::+ pairs two lists.
    With a placeholder and no other source, values are read from stdin.

    \b
    Examples:
      sexton run -j4 -- gzip -k {} ::: *.txt
      find . -name '*.wav' -print0 | sexton run -0 -- flac {}
      sexton run --table grid.csv --results out.csv -- python train.py --lr {lr}
      sexton run --range 1-1000 --shell -- './sim {} > out/{}.txt'
    """
    with status.bad_input(InputError, ValueError, OSError, RuntimeError):
        max_fails = job_flags.pop("max_fails")  # of this run, and not of those that it resumes
        max_failures = None if max_fails is None else units.count("--max-fails", max_fails, least=1)
        elsewhere = pilot not in (None, "local")
        prepared = Preparation(job_flags, elsewhere=elsewhere, resumable=state is not None)
        agent = {name: job_flags.pop(name) for name in _FOR_AGENTS}
        request = _pilot(pilot, flags.take_pilot(job_flags), agent)
        jobs = submitting.jobs(jobs)
        cpus = flags.cpus(jobs, least=0 if pilot else 1) or (0 if pilot else capacity.cpus())
        named = flags.pairs("--offer", offer)
        offered = {name: named.pop(name, None) for name in ("memory", "gpus")}
        setup = node_options.node_setup(cpus, resources=named, **offered, **agent) if cpus else None
        settings = ControllerSettings(setup)
        settings.shared = node_options.shared_resources(flags.pairs("--shared", shared), setup)
        if state is None and any(job_flags[name] for name in _OF_EARLIER_JOBS):
            raise ValueError("--key and --after refer to earlier jobs, so they need --state")
        prepared.finish(job_flags, is_group=True)
        maker = prepared.maker
        if results is not None and prepared.reads(results):
            raise ValueError(f"--results is {results!r}, which holds the inputs; name another file")
        if request and not setup:
            _check_grace(request, maker.options.grace_s)
        if dry_run:
            submitting.print_commands(prepared.plan, maker)
            return status.OK
        if request is None or (pilot == "local" and not request.setup):
            # Another machine, or a set-up line, may bring what this one lacks.
            maker.check_program(prepared.plan.program)
        table = None
        if results is not None:
            from sexton.cli.results_file import ResultsFile  # only it needs sqlite3

            table = ResultsFile(results)
            prepared.plan = table.follow(prepared.plan)
        check = partial(_check, prepared)
        start_pool = partial(CommandPool, maker, settings, state, request, check)
        run = _ForegroundRun(prepared, start_pool, keep_order, tag, max_failures, table)
    code = run.finish()
    prepared.plan.warn_of_ignored_input()
    return code


def _check(prepared: Preparation, ask: Ask) -> None:
    maker = prepared.maker
    prepared.refuse_unmet_needs(ask)
    for job_id in (*maker.options.after[-1:], *maker.options.after_any[-1:]):
        ask(ShowJob(job_id))
    prepared.link_groups(ask)


def _check_grace(request: PilotSpec, grace_s: float) -> None:
    """Before the engine is asked for anything."""
    if request.time_s and grace_s > DEFAULT_GRACE_S:
        most_s = deadlines(request.time_s, request.margin_s).kill_s
        if grace_s >= most_s:
            raise ValueError(
                f"--grace is {grace_s:g} s, but a pilot of {request.time_s:g} s has only "
                f"{most_s:.0f} s for a job and its grace; shorten it, or raise --pilot-time"
            )


def _pilot(engine: str | None, given: dict[str, Any], agent: dict[str, Any]) -> PilotSpec | None:
    if given and engine is None:
        raise ValueError("the --pilot- flags need --pilot ENGINE")
    if engine is None:
        return None
    from sexton.client.pilot_options import pilot_spec  # few runs have a pilot

    return pilot_spec(engine, given | agent)


class _ForegroundRun:
    def __init__(
        self,
        prepared: Preparation,
        start: _StartPool,
        keep_order: bool,
        tag: bool,
        max_failures: int | None,
        table: "ResultsFile | None",
    ) -> None:
        self._table = table
        self._keep_order = keep_order
        self._tag = tag
        self._max_failures = max_failures
        self._reports: SimpleQueue[CommandReport | None] = SimpleQueue()
        self._summary = Summary()
        self._held: dict[int, CommandReport] = {}
        self._printed = 0
        self._status: int | None = None  # set once the run is cut short
        self._unwritable: dict[int, OSError] = {}
        self._bar: Bar | None = None
        self._typed = prepared.plan.typed
        self._began = self._drawn_at = time.monotonic()
        self._interrupted = False
        self._deadlines: SimpleQueue[float] = SimpleQueue()
        # Signals wait for their handlers. New threads keep the mask, so all come to this one.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        (stdout, stdout_end), (stderr, stderr_end) = os.pipe(), os.pipe()
        self._pool = start(self._reports.put, (stdout_end, stderr_end))
        shortage.start_waiting(spares=0)  # jobs are about to run, so it may no longer give up
        os.close(stdout_end)
        os.close(stderr_end)
        # With a limit on failures nothing is queued, so no job starts after the last one allowed.
        self._room_follows_output = not max_failures
        self._feeder = self._start_feeder(prepared)
        self._pumps = [start_thread(self._pump, stdout, 1), start_thread(self._pump, stderr, 2)]
        start_thread(self._watch_stdout)
        start_thread(self._leave_at_deadline)
        for signum in _SIGNALS:
            if signal.getsignal(signum) != signal.SIG_IGN:
                signal.signal(signum, self._on_signal)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _start_feeder(self, prepared: Preparation) -> Feeder:
        plan, maker, first = prepared.plan, prepared.maker, 0
        at_once = max(1, self._pool.cpus // prepared.fewest_cpus)
        at_once = min(at_once, maker.options.max_running or at_once)
        ahead = _AHEAD_IN_ORDER if self._keep_order else _AHEAD
        if self._max_failures:
            ahead = 0
        elif "priority" in maker.per_input:
            ahead, first = _AHEAD_BY_PRIORITY, 0 if plan.total is None else _AHEAD_BY_PRIORITY
        return Feeder(plan, self._pool, at_once, ahead, first, lambda: self._reports.put(None))

    def _on_signal(self, signum: int, _: object) -> None:
        """Only Ctrl-C kills when repeated: `timeout` and a closing terminal send theirs twice."""
        self._cut_short(128 + signum)
        if signum != signal.SIGINT:
            self._deadlines.put(time.monotonic() + self._pool.grace_s + _LINGER_S)
        elif self._interrupted:
            self._pool.stop("kill")
            self._deadlines.put(time.monotonic() + _LINGER_S)
        else:
            self._interrupted = True
            if os.isatty(2):
                say("cancelling; Ctrl-C again kills", "\r\x1b[Ksexton: ")

    def _leave_at_deadline(self) -> None:
        """Ends a run that a stalled reader or a frozen controller holds up after a signal."""
        deadline = self._deadlines.get()
        with suppress(Empty):
            while (left_s := deadline - time.monotonic()) > 0:
                deadline = min(deadline, self._deadlines.get(timeout=left_s))
        self._pool.close(force=True)
        time.sleep(_LINGER_S)
        if self._table:
            with suppress(Empty):
                while True:
                    if report := self._reports.get_nowait():
                        self._table.add(report)
            self._table.write()
        os._exit(self._status or status.INTERRUPTED)

    def _cut_short(self, code: int) -> None:
        self._status = self._status or code
        self._feeder.stop()
        self._pool.stop("cancel")
        self._reports.put(None)

    def _watch_stdout(self) -> None:
        """Sees the reader of a pipe leave, even while there is nothing to write."""
        poll = select.poll()
        poll.register(1, 0)
        if poll.poll()[0][1] & select.POLLERR:
            self._cannot_write(1, BrokenPipeError())

    def _cannot_write(self, fd: int, error: OSError) -> None:
        self._unwritable.setdefault(fd, error)
        closed = isinstance(error, BrokenPipeError)
        self._cut_short(status.CLOSED_PIPE if closed else status.NOT_DONE)

    def _pump(self, source: int, fd: int) -> None:
        """Passes on the output of a single job as it comes."""
        pieces = iter(lambda: os.read(source, 1 << 16), b"")
        first = next(pieces, b"")
        single = self._feeder.single
        tag = printer.tag_bytes(single.tag) if single and self._tag else None
        try:
            printer.copy(chain([first], pieces), fd, tag)
        except OSError as error:
            self._cannot_write(fd, error)
            for _ in pieces:
                pass

    def finish(self) -> int:
        self._follow()
        if self._table and not self._table.is_on_stream:
            self._table.write()  # the pool may be slow to close
        self._pool.close(force=False)
        # A stuck process may hold the pipes open.
        for pump in self._pumps:
            pump.join(_TICK_S if self._summary.states["stuck"] else None)
        self._erase_bar()
        if self._table:
            self._table.write()
        return self._summarize()

    def _follow(self) -> None:
        feeder = self._feeder
        moving_at = time.monotonic()
        while not feeder.finished or self._summary.ended < feeder.submitted:
            try:
                report = self._reports.get(timeout=_TICK_S)
            except Empty:
                report = None
                if self._pool.breakage():
                    feeder.stop()
                if not self._pool.is_stalled():
                    moving_at = time.monotonic()
                elif time.monotonic() > moving_at + _STALLED_S:
                    feeder.stop()
                    self._pool.close(force=True)
            if report:
                self._take(report)
            self._draw_bar()

    def _take(self, report: CommandReport) -> None:
        self._summary.add(report)
        if self._table:
            self._table.add(report)
        if self._max_failures and self._summary.failed >= self._max_failures and not self._status:
            self._cut_short(status.NOT_DONE)
        if not self._room_follows_output:
            self._feeder.make_room()
        self._held[report.item.position if self._keep_order else self._printed + 1] = report
        while ready := self._held.pop(self._printed + 1, None):
            self._print(ready)
            self._printed += 1
            if self._room_follows_output:
                self._feeder.make_room()

    def _print(self, report: CommandReport) -> None:
        for fd, output in ((1, report.stdout), (2, report.stderr)):
            if not any(output) or fd in self._unwritable:
                continue
            self._erase_bar()
            tag = printer.tag_bytes(report.item.tag) if self._tag else None
            try:
                if not printer.copy(self._pool.read(output), fd, tag) and self._has_bar(fd):
                    printer.write(2, b"\n")  # or the bar would erase the unfinished line
            except OSError as error:
                self._cannot_write(fd, error)

    def _has_bar(self, fd: int = 2) -> bool:
        return os.isatty(2) and os.isatty(fd) and os.environ.get("TERM") != "dumb"

    def _draw_bar(self) -> None:
        if time.monotonic() < self._drawn_at + _TICK_S:
            return
        self._drawn_at = time.monotonic()
        if self._typed or self._feeder.single or not self._feeder.submitted or not self._has_bar():
            return
        if self._bar is None:
            from sexton.cli.output.progress import Bar  # rich is slow to import

            self._bar = Bar(self._began)
        with suppress(OSError):
            self._bar.draw(self._summary.ended, self._summary.failed, self._feeder.total)

    def _erase_bar(self) -> None:
        if self._bar:
            with suppress(OSError):
                self._bar.erase()

    def _summarize(self) -> int:
        feeder, summary = self._feeder, self._summary
        if self._status == status.CLOSED_PIPE:
            return self._status
        summary.show(feeder.total)
        for fd, error in self._unwritable.items():
            say(f"cannot write to {'stdout' if fd == 1 else 'stderr'}: {error.strerror}")
        if unwritten := self._table and self._table.problem:
            say(unwritten)
        breakage = self._pool.breakage()
        if feeder.error and not isinstance(feeder.error, BrokenExecutor):  # that is the breakage
            say(str(feeder.error))
        if breakage:
            say(breakage)
        if self._status:
            return self._status
        if feeder.error and not isinstance(feeder.error, RuntimeError):
            return status.BAD_INPUT
        if breakage or unwritten or feeder.error or self._pool.housekeeping_failed:
            return status.NOT_DONE
        return status.OK if summary.states["done"] == summary.ended else status.NOT_DONE
