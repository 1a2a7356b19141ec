"""What a node does for one attempt: fetch its files, prolog, the job itself, housekeeping.

Once the prolog has begun, so has the attempt, and housekeeping follows however it ends. A warm
worker has one prolog and one housekeeping for all its calls, and so has an actor.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Literal, Protocol

from msgspec import Struct, structs

from sexton.model.jobs import Context, File, Options, Outcome, Reason, files_among
from sexton.model.nodes import NodeSetup
from sexton.model.tasks import Call, Command, inputs
from sexton.model.units import show_returncode
from sexton.protocol import agent as ap
from sexton.store.transfer import NodeCache
from sexton.wire.loop import Callback

# Prologs and housekeeping are run as attempts with ids from here on, which no controller reaches.
FIRST_HOOK = 1 << 62
# Housekeeping whose keeper is killed runs again, but the script itself may be the killer.
_MAX_REPEATS = 2

AttemptReport = ap.Report | ap.Returned


class HandedOver(Struct, gc=False):
    """The warm worker that this attempt left has been given the next call, and is that one's."""

    attempt: int
    to: int


class Split(Struct, gc=False):
    """A slot has made two of a range of calls. The first keeps its id."""

    first: ap.Assign
    rest: ap.Assign


# A slot's own `Cleaned` says that the warm worker which an attempt left is gone.
SlotReport = AttemptReport | HandedOver


def attempt_of(report: SlotReport) -> int:
    return report.attempts[0] if isinstance(report, ap.Returned) else report.attempt


def is_warm(assign: ap.Assign) -> bool:
    return assign.options.keep_warm and type(assign.task) is Call


def _files(assign: ap.Assign, context: Context) -> list[File]:
    files = inputs(assign.task, context, assign.options)
    for values in assign.values.values() if assign.values else ():
        files += files_among(*values)
    return files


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


class _NodeAttempt(Struct, gc=False):
    job: int
    stage: Literal["fetch", "prolog", "job", "warm", "housekeeping"]
    assign: ap.Assign | None = None
    context: Context | None = None
    hook: ap.Assign | None = None
    fetched: bool = False
    has_prolog: bool = False
    stopped: Reason | None = None
    stuck: bool = False
    timed_out: bool = False  # its hook
    repeats: int = 0  # of its housekeeping

    def may_repeat(self) -> bool:
        was_cut_short = self.stopped or self.stuck or self.timed_out
        return self.stage == "housekeeping" and not was_cut_short and self.repeats < _MAX_REPEATS


class AttemptRunner:
    def __init__(
        self,
        runner: Runner,
        files: NodeCache | None,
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
        self._states: dict[int, _NodeAttempt] = {}
        self._fetching: dict[int, deque[int]] = {}  # by lane, as its attempts start in order
        self._hooks: dict[int, int] = {}  # the attempt that each running hook serves
        self._last_hook = FIRST_HOOK
        self._killing = self._is_leaving = False

    def running(self, attempt: int) -> ap.Assign | None:
        state = self._states.get(attempt)
        return state.assign if state and state.stage == "job" else None

    def assigns(self) -> list[ap.Assign]:
        """Of the attempts that have not finished."""
        states = (
            each for each in self._states.values() if each.stage in ("fetch", "prolog", "job")
        )
        return [each.assign for each in states if each.assign]

    def find(self, job: int, number: int) -> ap.Assign | None:
        return next((a for a in self.assigns() if (a.job, a.number) == (job, number)), None)

    def has_only_stuck(self) -> bool:
        return all(state.stuck for state in self._states.values())

    def start(self, assign: ap.Assign, context: Context) -> None:
        if self._setup.code and not context.code:  # it was submitted before its pool had pilots
            context = structs.replace(context, code=self._setup.code)
        state = self._states[assign.attempt] = _NodeAttempt(assign.job, "fetch", assign, context)
        if self._files is None:
            self._begin(assign.attempt, state)
        else:
            self._fetching.setdefault(assign.lane, deque()).append(assign.attempt)
            self._files.get(_files(assign, context), partial(self._on_fetched, assign, state))

    def _on_fetched(self, assign: ap.Assign, state: _NodeAttempt, error: str) -> None:
        state.fetched = True
        if error and assign.attempt in self._states:
            self._drop(assign.attempt)
            lost = Outcome(reason="lost", error=f"its input did not reach the node: {error}")
            self._report(ap.Finished(assign.attempt, lost))
        self._begin_fetched(assign.lane)

    def _begin_fetched(self, lane: int) -> None:
        waiting = self._fetching.get(lane)
        while waiting and not ((state := self._states.get(waiting[0])) and not state.fetched):
            attempt = waiting.popleft()
            if state:
                self._begin(attempt, state)
        if not waiting:
            self._fetching.pop(lane, None)

    def _begin(self, attempt: int, state: _NodeAttempt) -> None:
        if self._setup.prolog and not (state.assign and state.assign.follows):
            state.stage, state.has_prolog = "prolog", True
            self._report(ap.Started(attempt))
            self._run_hook(attempt, state)
        else:
            self._run(state)

    def _run(self, state: _NodeAttempt) -> None:
        assert state.assign and state.context
        state.stage = "job"
        # After a prolog it cannot be handed back, and would be offered to keeper after keeper.
        if state.has_prolog and self._runner.is_past_fence(state.assign):
            lost = Outcome(reason="lost", error="its node was cut off during the prolog")
            self._finish(ap.Finished(state.assign.attempt, lost))
        else:
            self._runner.start(state.assign, state.context)

    def _run_hook(self, attempt: int, state: _NodeAttempt) -> None:
        argv = self._setup.prolog if state.stage == "prolog" else self._setup.housekeeping
        hook = self._last_hook = self._last_hook + 1
        options = Options(timeout_s=self._setup.hook_timeout_s)
        state.hook = ap.Assign(hook, hook, state.job, 1, 0, Command(list(argv)), options)
        state.hook.devices = state.assign.devices if state.assign else ()
        state.stopped, state.stuck, state.timed_out = None, False, False
        self._hooks[hook] = attempt
        self._runner.start(state.hook, self._hook_context)

    def recover(self, attempt: int, job: int, *, finished: bool) -> None:
        state = self._states[attempt] = _NodeAttempt(job, "job")
        if finished:
            self._start_housekeeping(attempt, state)
        else:
            lost = Outcome(reason="lost", error="its agent was killed")
            self._finish(ap.Finished(attempt, self._runner.partial_output(attempt, lost)))

    def stop(self, attempt: int, stop_mode: ap.StopMode) -> None:
        state = self._states.get(attempt)
        if state is None or state.assign is None or state.stage == "housekeeping":
            return
        if state.stage == "fetch":
            self._return_from(attempt, state.assign.lane)
        elif stop_mode != "withdraw" or not state.has_prolog or state.stage == "warm":
            if stop_mode != "withdraw":
                state.stopped = state.stopped or stop_mode
            self._runner.stop(state.hook or state.assign, stop_mode)

    def _return_from(self, attempt: int, lane: int) -> None:
        """Those that wait behind it go back too. Else they would start before their own stops."""
        waiting = list(self._fetching[lane])
        returned = [each for each in waiting[waiting.index(attempt) :] if each in self._states]
        for each in returned:
            self._drop(each)
        self._report(ap.Returned(returned))
        self._begin_fetched(lane)

    def stop_all(self, stop_mode: ap.StopMode) -> None:
        """After a kill, housekeeping is left for the next agent."""
        self._killing |= stop_mode == "kill"
        self._is_leaving = True
        for attempt in reversed(list(self._states)):
            self.stop(attempt, stop_mode)
            if self._killing:
                self.stop_housekeeping(attempt)

    def stop_housekeeping(self, attempt: int) -> None:
        state = self._states.get(attempt)
        if state and state.hook and state.stage == "housekeeping":
            state.stopped = "kill"
            self._runner.stop(state.hook, "kill")

    def signal(self, attempt: int, signum: int) -> None:
        if assign := self.running(attempt):
            self._runner.signal(assign, signum)

    def on_report(self, report: SlotReport) -> None:
        if isinstance(report, ap.Returned):
            self._on_returned(report.attempts)
        elif isinstance(report, HandedOver):
            self._hand_over(report)
        elif type(report) is ap.Cleaned:
            self._start_housekeeping(report.attempt, self._states[report.attempt])
        elif report.attempt in self._hooks:
            self._on_hook_report(self._hooks[report.attempt], report)
        elif type(report) is ap.Finished:
            self._finish(report)
        else:
            self._states[report.attempt].stuck |= type(report) is ap.Stuck
            self._report(report)

    def on_split(self, split: Split) -> None:
        state = self._states[split.first.attempt]
        rest = structs.replace(state, job=split.rest.job, assign=split.rest)
        state.assign, self._states[split.rest.attempt] = split.first, rest
        if self._files and state.context:
            self._files.get(_files(split.rest, state.context), lambda _: None)

    def _hand_over(self, report: HandedOver) -> None:
        """On a node with hooks the next call now owes the housekeeping, so it cannot go back."""
        self._drop(report.attempt)
        self._report(ap.Cleaned(report.attempt))
        state = self._states[report.to]
        if state.assign and (self._setup.prolog or self._setup.housekeeping):
            state.has_prolog, state.assign.follows = True, 0

    def _on_returned(self, attempts: list[int]) -> None:
        returned = []
        for attempt in attempts:
            if attempt in self._hooks:
                attempt = self._hooks.pop(attempt)
                state = self._states[attempt]
                if state.stopped:
                    self._on_hook_end(attempt, state, "")
                else:
                    self._run_hook(attempt, state)
            elif not self._states[attempt].has_prolog:
                self._drop(attempt)
                returned.append(attempt)
            elif (state := self._states[attempt]).stopped:
                self._finish(ap.Finished(attempt, Outcome(reason=state.stopped)))
            else:
                self._run(state)
        if returned:
            self._report(ap.Returned(returned))

    def _on_hook_report(self, attempt: int, report: ap.Report) -> None:
        state = self._states[attempt]
        if isinstance(report, ap.Stuck):
            state.stuck = True
            self._report(ap.Stuck(attempt, report.pids))
        elif isinstance(report, ap.Signalled) and state.stage == "prolog":
            self._report(ap.Signalled(attempt, report.signal, report.pids))
        elif isinstance(report, ap.Stopping) and report.cause == "timeout":
            state.timed_out = True
        elif isinstance(report, ap.Finished):
            del self._hooks[report.attempt]
            outcome, problem = report.outcome, ""
            tail = self._runner.log_tail(outcome)
            if outcome.reason == "lost" and state.may_repeat():
                state.repeats += 1
                self._run_hook(attempt, state)
                return
            if state.timed_out:
                problem = f"timed out after {self._setup.hook_timeout_s:g} s"
            elif outcome.reason:
                problem = f"failed: {outcome.error or show_returncode(outcome.returncode or 0)}"
            elif state.stuck and state.stage == "prolog":  # a stuck job cannot go back to running
                problem = "left processes that SIGKILL did not end in time"
            tail = tail and f": {tail}"
            self._on_hook_end(attempt, state, problem and f"the {state.stage} {problem}{tail}")

    def _on_hook_end(self, attempt: int, state: _NodeAttempt, error: str) -> None:
        state.hook = None
        if state.stage == "housekeeping":
            self._drop(attempt)
            if not (state.stopped and self._killing):
                self._report(ap.Cleaned(attempt, "" if state.stopped else error))
        elif state.stopped:
            self._finish(ap.Finished(attempt, Outcome(reason=state.stopped)))
        elif error:
            self._finish(ap.Finished(attempt, Outcome(reason="prolog", error=error)))
        else:
            self._run(state)

    def _finish(self, report: ap.Finished) -> None:
        state = self._states[report.attempt]
        if report.is_warm:
            state.stage = "warm"
            self._report(report)
            if self._is_leaving:
                self.stop(report.attempt, "kill" if self._killing else "cancel")
        elif self._setup.housekeeping and not (state.assign and state.assign.follows):
            self._report(ap.Finished(report.attempt, report.outcome, housekeeping=True))
            self._start_housekeeping(report.attempt, state)
        else:
            self._drop(report.attempt)
            self._report(report)

    def _start_housekeeping(self, attempt: int, state: _NodeAttempt) -> None:
        state.stage = "housekeeping"
        if self._setup.housekeeping and not self._killing:
            self._run_hook(attempt, state)
        else:
            state.stopped = "kill" if self._setup.housekeeping else None
            self._on_hook_end(attempt, state, "")

    def _drop(self, attempt: int) -> None:
        state = self._states.pop(attempt)
        if self._files and state.assign and state.context:
            self._files.release(_files(state.assign, state.context))
        self._on_drop()
