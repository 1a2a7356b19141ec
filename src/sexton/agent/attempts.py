"""What a node does for one attempt: fetch its files, prolog, the job itself, housekeeping.

Once the prolog has begun, so has the attempt, and housekeeping follows however it ends.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Literal, Protocol

from msgspec import Struct

from sexton.model.jobs import Context, File, Options, Outcome, Reason
from sexton.model.nodes import NodeSetup
from sexton.model.tasks import Command, inputs
from sexton.model.units import show_returncode
from sexton.protocol import agent as ap
from sexton.wire.loop import Callback

# Prologs and housekeeping are run as attempts with ids from here on, which no controller reaches.
FIRST_HOOK = 1 << 62
# Housekeeping whose keeper is killed runs again, but the script itself may be the killer.
_MAX_REPEATS = 2

AttemptReport = ap.Report | ap.Returned


def attempt_of(report: AttemptReport) -> int:
    return report.attempts[0] if isinstance(report, ap.Returned) else report.attempt


class Runner(Protocol):
    """Runs processes, and reports on them to `AttemptRunner.on_report`."""

    def start(self, assign: ap.Assign, context: Context) -> None: ...

    def stop(self, assign: ap.Assign, stop_mode: ap.StopMode) -> None: ...

    def signal(self, assign: ap.Assign, signum: int) -> None: ...

    def fence(self, deadline: float) -> None: ...

    def is_past_fence(self, assign: ap.Assign) -> bool:
        """No keeper would start it."""

    def partial_output(self, attempt: int, outcome: Outcome) -> Outcome:
        """Adds the output that a lost attempt left."""

    def log_tail(self, outcome: Outcome) -> str:
        """The last lines of its output, which is then discarded."""

    def close(self, force: bool, then: Callable[[bool], None]) -> None: ...


class FileCache(Protocol):
    """Brings a job's files from the controller, and keeps them until they are released."""

    def get(self, files: list[File], then: Callable[[str], None]) -> None: ...

    def release(self, files: list[File]) -> None: ...


class _AttemptState(Struct, gc=False):
    job: int
    stage: Literal["fetch", "prolog", "job", "housekeeping"]
    assign: ap.Assign | None = None
    context: Context | None = None
    hook: ap.Assign | None = None
    fetched: bool = False
    stopped: Reason | None = None
    stuck: bool = False
    timed_out: bool = False  # the hook passed its timeout
    repeats: int = 0  # of its housekeeping

    def may_repeat(self) -> bool:
        was_cut_short = self.stopped or self.stuck or self.timed_out
        return self.stage == "housekeeping" and not was_cut_short and self.repeats < _MAX_REPEATS


class AttemptRunner:
    def __init__(
        self,
        runner: Runner,
        files: FileCache | None,
        setup: NodeSetup,
        hook_context: Context,
        report: Callable[[AttemptReport], None],
        on_drop: Callback,
    ) -> None:
        """`on_drop` is called whenever an attempt needs nothing more."""
        self._runner = runner
        self._files = files
        self.is_remote = files is not None
        self._setup = setup
        self._hook_context = hook_context
        self._report = report
        self._on_drop = on_drop
        self.fence, self.close = runner.fence, runner.close
        self._work: dict[int, _AttemptState] = {}
        self._fetching: dict[int, deque[int]] = {}  # by lane, as its attempts start in order
        self._hooks: dict[int, int] = {}  # the attempt that each running hook serves
        self._last_hook = FIRST_HOOK
        self._killing = False

    def running(self, attempt: int) -> ap.Assign | None:
        work = self._work.get(attempt)
        return work.assign if work and work.stage == "job" else None

    def has_only_stuck(self) -> bool:
        return all(work.stuck for work in self._work.values())

    def start(self, assign: ap.Assign, context: Context) -> None:
        work = self._work[assign.attempt] = _AttemptState(assign.job, "fetch", assign, context)
        if self._files is None:
            self._begin(assign.attempt, work)
        else:
            self._fetching.setdefault(assign.lane, deque()).append(assign.attempt)
            self._files.get(
                inputs(assign.task, context, assign.options),
                partial(self._on_fetched, assign, work),
            )

    def _on_fetched(self, assign: ap.Assign, work: _AttemptState, error: str) -> None:
        work.fetched = True
        if error and assign.attempt in self._work:
            self._drop(assign.attempt)
            lost = Outcome(reason="lost", error=f"its input did not reach the node: {error}")
            self._report(ap.Finished(assign.attempt, lost))
        self._advance(assign.lane)

    def _advance(self, lane: int) -> None:
        waiting = self._fetching.get(lane)
        while waiting and not ((work := self._work.get(waiting[0])) and not work.fetched):
            attempt = waiting.popleft()
            if work:
                self._begin(attempt, work)
        if not waiting:
            self._fetching.pop(lane, None)

    def _begin(self, attempt: int, work: _AttemptState) -> None:
        if self._setup.prolog:
            work.stage = "prolog"
            self._report(ap.Started(attempt))
            self._run_hook(attempt, work)
        else:
            self._run(work)

    def _run(self, work: _AttemptState) -> None:
        assert work.assign and work.context
        work.stage = "job"
        # After a prolog it cannot be handed back, and would be offered to keeper after keeper.
        if self._setup.prolog and self._runner.is_past_fence(work.assign):
            lost = Outcome(reason="lost", error="its node was cut off during the prolog")
            self._finish(work.assign.attempt, work, lost)
        else:
            self._runner.start(work.assign, work.context)

    def _run_hook(self, attempt: int, work: _AttemptState) -> None:
        argv = self._setup.prolog if work.stage == "prolog" else self._setup.housekeeping
        hook = self._last_hook = self._last_hook + 1
        options = Options(timeout_s=self._setup.hook_timeout_s)
        work.hook = ap.Assign(hook, hook, work.job, 1, 0, Command(list(argv)), options)
        work.stopped, work.stuck, work.timed_out = None, False, False
        self._hooks[hook] = attempt
        self._runner.start(work.hook, self._hook_context)

    def recover(self, attempt: int, job: int, *, finished: bool) -> None:
        work = self._work[attempt] = _AttemptState(job, "job")
        if finished:
            self._start_housekeeping(attempt, work)
        else:
            lost = Outcome(reason="lost", error="its agent was killed")
            self._finish(attempt, work, self._runner.partial_output(attempt, lost))

    def stop(self, attempt: int, stop_mode: ap.StopMode) -> None:
        work = self._work.get(attempt)
        if work is None or work.assign is None or work.stage == "housekeeping":
            return
        if work.stage == "fetch":
            self._drop(attempt)
            self._report(ap.Returned([attempt]))
            self._advance(work.assign.lane)
        elif stop_mode != "withdraw" or not self._setup.prolog:
            if stop_mode != "withdraw":
                work.stopped = work.stopped or stop_mode
            self._runner.stop(work.hook or work.assign, stop_mode)

    def stop_all(self, stop_mode: ap.StopMode) -> None:
        """After a kill, housekeeping is left for the next agent."""
        self._killing |= stop_mode == "kill"
        for attempt in reversed(list(self._work)):
            self.stop(attempt, stop_mode)
            if self._killing:
                self.stop_housekeeping(attempt)

    def stop_housekeeping(self, attempt: int) -> None:
        work = self._work.get(attempt)
        if work and work.hook and work.stage == "housekeeping":
            work.stopped = "kill"
            self._runner.stop(work.hook, "kill")

    def signal(self, attempt: int, signum: int) -> None:
        if assign := self.running(attempt):
            self._runner.signal(assign, signum)

    def on_report(self, report: AttemptReport) -> None:
        if isinstance(report, ap.Returned):
            self._on_returned(report.attempts)
        elif report.attempt in self._hooks:
            self._on_hook_report(self._hooks[report.attempt], report)
        elif type(report) is ap.Finished:
            self._finish(report.attempt, self._work[report.attempt], report.outcome, report)
        else:
            self._work[report.attempt].stuck |= type(report) is ap.Stuck
            self._report(report)

    def _on_returned(self, attempts: list[int]) -> None:
        returned = []
        for attempt in attempts:
            if attempt in self._hooks:
                attempt = self._hooks.pop(attempt)
                work = self._work[attempt]
                if work.stopped:
                    self._on_hook_end(attempt, work, "")
                else:
                    self._run_hook(attempt, work)
            elif not self._setup.prolog:
                self._drop(attempt)
                returned.append(attempt)
            elif (work := self._work[attempt]).stopped:
                self._finish(attempt, work, Outcome(reason=work.stopped))
            else:
                self._run(work)
        if returned:
            self._report(ap.Returned(returned))

    def _on_hook_report(self, attempt: int, report: ap.Report) -> None:
        work = self._work[attempt]
        if isinstance(report, ap.Stuck):
            work.stuck = True
            self._report(ap.Stuck(attempt, report.pids))
        elif isinstance(report, ap.Signalled) and work.stage == "prolog":
            self._report(ap.Signalled(attempt, report.signal, report.pids))
        elif isinstance(report, ap.Stopping) and report.cause == "timeout":
            work.timed_out = True
        elif isinstance(report, ap.Finished):
            del self._hooks[report.attempt]
            outcome, problem = report.outcome, ""
            tail = self._runner.log_tail(outcome)
            if outcome.reason == "lost" and work.may_repeat():
                work.repeats += 1
                self._run_hook(attempt, work)
                return
            if work.timed_out:
                problem = f"timed out after {self._setup.hook_timeout_s:g} s"
            elif outcome.reason:
                problem = f"failed: {outcome.error or show_returncode(outcome.returncode or 0)}"
            elif work.stuck and work.stage == "prolog":  # a stuck job cannot go back to running
                problem = "left processes that SIGKILL did not end in time"
            tail = tail and f": {tail}"
            self._on_hook_end(attempt, work, problem and f"the {work.stage} {problem}{tail}")

    def _on_hook_end(self, attempt: int, work: _AttemptState, error: str) -> None:
        work.hook = None
        if work.stage == "housekeeping":
            self._drop(attempt)
            if not (work.stopped and self._killing):
                self._report(ap.Cleaned(attempt, "" if work.stopped else error))
        elif work.stopped or error:
            cause = "" if work.stopped else error
            self._finish(attempt, work, Outcome(reason=work.stopped or "prolog", error=cause))
        else:
            self._run(work)

    def _finish(
        self, attempt: int, work: _AttemptState, outcome: Outcome, report: ap.Finished | None = None
    ) -> None:
        if self._setup.housekeeping:
            self._report(ap.Finished(attempt, outcome, housekeeping=True))
            self._start_housekeeping(attempt, work)
        else:
            self._drop(attempt)
            self._report(report or ap.Finished(attempt, outcome))

    def _start_housekeeping(self, attempt: int, work: _AttemptState) -> None:
        work.stage = "housekeeping"
        if self._setup.housekeeping and not self._killing:
            self._run_hook(attempt, work)
        else:
            work.stopped = "kill" if self._setup.housekeeping else None
            self._on_hook_end(attempt, work, "")

    def _drop(self, attempt: int) -> None:
        work = self._work.pop(attempt)
        if self._files and work.assign and work.context:
            self._files.release(inputs(work.assign.task, work.context, work.assign.options))
        self._on_drop()
