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
# Housekeeping whose keeper is killed runs anew, but the script itself may be the killer.
_MAX_REPEATS = 2

Report = ap.Report | ap.Returned


class Runner(Protocol):
    """The node's processes."""

    report: Callable[[Report], None]

    def start(self, assign: ap.Assign, context: Context) -> None: ...

    def stop(self, assign: ap.Assign, stop_mode: ap.StopMode) -> None: ...

    def signal(self, assign: ap.Assign, signum: int) -> None: ...

    def fence(self, deadline: float) -> None: ...

    def is_past_fence(self, assign: ap.Assign) -> bool:
        """No keeper would start it."""

    def remains(self, attempt: int, outcome: Outcome) -> Outcome:
        """Adds the output that a lost attempt left."""

    def last_words(self, outcome: Outcome) -> str:
        """Also discards the output."""

    def close(self, force: bool, then: Callable[[bool], None]) -> None: ...


class Files(Protocol):
    """Brings a job's files from the controller, and keeps them until they are let go."""

    def get(self, files: list[File], then: Callable[[str], None]) -> None: ...

    def let_go(self, files: list[File]) -> None: ...


class _Work(Struct, gc=False):
    job: int
    stage: Literal["fetch", "prolog", "job", "housekeeping"]
    assign: ap.Assign | None = None
    context: Context | None = None
    hook: ap.Assign | None = None
    fetched: bool = False
    stopped: Reason | None = None
    stuck: bool = False
    late: bool = False  # the hook passed its timeout
    repeats: int = 0  # of its housekeeping

    def may_repeat(self) -> bool:
        troubled = self.stopped or self.stuck or self.late
        return self.stage == "housekeeping" and not troubled and self.repeats < _MAX_REPEATS


class AttemptRunner:
    def __init__(
        self, runner: Runner, files: Files | None, setup: NodeSetup, hook_context: Context
    ) -> None:
        self._runner = runner
        runner.report = self._on_report
        self._files = files
        self.is_remote = files is not None
        self._setup = setup
        self._hook_context = hook_context
        self.report: Callable[[Report], None] = lambda report: None
        self.on_change: Callback = lambda: None
        self.fence, self.close = runner.fence, runner.close
        self._work: dict[int, _Work] = {}
        self._fetching: dict[int, deque[int]] = {}  # by lane, as its attempts start in order
        self._hooks: dict[int, int] = {}
        self._last_hook = FIRST_HOOK
        self._killing = False

    def running(self, attempt: int) -> ap.Assign | None:
        work = self._work.get(attempt)
        return work.assign if work and work.stage == "job" else None

    def is_quiet(self) -> bool:
        return all(work.stuck for work in self._work.values())

    def start(self, assign: ap.Assign, context: Context) -> None:
        work = self._work[assign.attempt] = _Work(assign.job, "fetch", assign, context)
        if self._files is None:
            self._begin(assign.attempt, work)
        else:
            self._fetching.setdefault(assign.lane, deque()).append(assign.attempt)
            self._files.get(
                inputs(assign.task, context, assign.options),
                partial(self._on_fetched, assign, work),
            )

    def _on_fetched(self, assign: ap.Assign, work: _Work, error: str) -> None:
        work.fetched = True
        if error and assign.attempt in self._work:
            self._drop(assign.attempt)
            lost = Outcome(reason="lost", error=f"its input did not reach the node: {error}")
            self.report(ap.Finished(assign.attempt, lost))
        self._advance(assign.lane)

    def _advance(self, lane: int) -> None:
        waiting = self._fetching.get(lane)
        while waiting and not ((work := self._work.get(waiting[0])) and not work.fetched):
            attempt = waiting.popleft()
            if work:
                self._begin(attempt, work)
        if not waiting:
            self._fetching.pop(lane, None)

    def _begin(self, attempt: int, work: _Work) -> None:
        if self._setup.prolog:
            work.stage = "prolog"
            self.report(ap.Started(attempt))
            self._run_hook(attempt, work)
        else:
            self._run(work)

    def _run(self, work: _Work) -> None:
        assert work.assign and work.context
        work.stage = "job"
        # After a prolog it cannot be handed back, and would be offered to keeper after keeper.
        if self._setup.prolog and self._runner.is_past_fence(work.assign):
            lost = Outcome(reason="lost", error="its node was cut off during the prolog")
            self._finish(work.assign.attempt, work, lost)
        else:
            self._runner.start(work.assign, work.context)

    def _run_hook(self, attempt: int, work: _Work) -> None:
        argv = self._setup.prolog if work.stage == "prolog" else self._setup.housekeeping
        hook = self._last_hook = self._last_hook + 1
        options = Options(timeout_s=self._setup.hook_timeout_s)
        work.hook = ap.Assign(hook, hook, work.job, 1, 0, Command(list(argv)), options)
        work.stopped, work.stuck, work.late = None, False, False
        self._hooks[hook] = attempt
        self._runner.start(work.hook, self._hook_context)

    def recover(self, attempt: int, job: int, *, finished: bool) -> None:
        work = self._work[attempt] = _Work(job, "job")
        if finished:
            self._keep_house(attempt, work)
        else:
            lost = Outcome(reason="lost", error="its agent was killed")
            self._finish(attempt, work, self._runner.remains(attempt, lost))

    def stop(self, attempt: int, stop_mode: ap.StopMode) -> None:
        work = self._work.get(attempt)
        if work is None or work.assign is None or work.stage == "housekeeping":
            return
        if work.stage == "fetch":
            self._drop(attempt)
            self.report(ap.Returned([attempt]))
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

    def _on_report(self, report: Report) -> None:
        if isinstance(report, ap.Returned):
            self._on_returned(report.attempts)
        elif report.attempt in self._hooks:
            self._on_hook_report(self._hooks[report.attempt], report)
        elif type(report) is ap.Finished:
            self._finish(report.attempt, self._work[report.attempt], report.outcome, report)
        else:
            self._work[report.attempt].stuck |= type(report) is ap.Stuck
            self.report(report)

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
            self.report(ap.Returned(returned))

    def _on_hook_report(self, attempt: int, report: ap.Report) -> None:
        work = self._work[attempt]
        if isinstance(report, ap.Stuck):
            work.stuck = True
            self.report(ap.Stuck(attempt, report.pids))
        elif isinstance(report, ap.Signalled) and work.stage == "prolog":
            self.report(ap.Signalled(attempt, report.signal, report.pids))
        elif isinstance(report, ap.Stopping) and report.cause == "timeout":
            work.late = True
        elif isinstance(report, ap.Finished):
            del self._hooks[report.attempt]
            outcome, problem = report.outcome, ""
            words = self._runner.last_words(outcome)
            if outcome.reason == "lost" and work.may_repeat():
                work.repeats += 1
                self._run_hook(attempt, work)
                return
            if work.late:
                problem = f"timed out after {self._setup.hook_timeout_s:g} s"
            elif outcome.reason:
                problem = f"failed: {outcome.error or show_returncode(outcome.returncode or 0)}"
            elif work.stuck and work.stage == "prolog":  # a stuck job cannot go back to running
                problem = "left processes that SIGKILL did not end in time"
            said = f": {words}" if words else ""
            self._on_hook_end(attempt, work, problem and f"the {work.stage} {problem}{said}")

    def _on_hook_end(self, attempt: int, work: _Work, error: str) -> None:
        work.hook = None
        if work.stage == "housekeeping":
            self._drop(attempt)
            if not (work.stopped and self._killing):
                self.report(ap.Cleaned(attempt, "" if work.stopped else error))
        elif work.stopped or error:
            cause = "" if work.stopped else error
            self._finish(attempt, work, Outcome(reason=work.stopped or "prolog", error=cause))
        else:
            self._run(work)

    def _finish(
        self, attempt: int, work: _Work, outcome: Outcome, report: ap.Finished | None = None
    ) -> None:
        if self._setup.housekeeping:
            self.report(ap.Finished(attempt, outcome, housekeeping=True))
            self._keep_house(attempt, work)
        else:
            self._drop(attempt)
            self.report(report or ap.Finished(attempt, outcome))

    def _keep_house(self, attempt: int, work: _Work) -> None:
        work.stage = "housekeeping"
        if self._setup.housekeeping and not self._killing:
            self._run_hook(attempt, work)
        else:
            work.stopped = "kill" if self._setup.housekeeping else None
            self._on_hook_end(attempt, work, "")

    def _drop(self, attempt: int) -> None:
        work = self._work.pop(attempt)
        if self._files and work.assign and work.context:
            self._files.let_go(inputs(work.assign.task, work.context, work.assign.options))
        self.on_change()
