"""Ranges of calls in the simulator. Fake keepers and checkers know only single attempts."""

from msgspec import structs

from sexton.agent.attempts import Split
from sexton.agent.slots.base import MAX_WAIT_S
from sexton.model import range_events
from sexton.model.jobs import Outcome
from sexton.protocol import agent as ap


def part(assign, start, stop):
    task, attempt, job = assign.task.part(start, stop), assign.attempt + start, assign.job + start
    return structs.replace(assign, task=task, attempt=attempt, job=job)


def singles(assign):
    return (
        [part(assign, at, at + 1) for at in range(assign.count)] if assign.count > 1 else [assign]
    )


def single_reports(records):
    for each in records:
        if type(each) is ap.Finished and each.count > 1:
            for at in range(each.count):
                yield ap.Finished(each.attempt + at, each.outcome.part(at, at + 1))
        elif type(each) is ap.Cleaned:
            yield from (ap.Cleaned(each.attempt + at) for at in range(each.count))
        else:
            yield each


def single_changes(changes, in_ranges):
    """A commit as it would be with no ranges. `in_ranges` has the jobs that were in one so far."""
    new = [
        whole.part(at, at + 1)
        for whole in changes.call_ranges
        for at in range(len(whole.spec.task.arguments))
    ]
    in_ranges.update(each.id for each in new)
    jobs = new + [each for each in changes.jobs if each.id not in in_ranges]
    return structs.replace(
        changes,
        jobs=sorted(jobs, key=lambda each: each.id),
        entries=[each for entry in changes.entries for each in range_events.expand(entry)],
        finals=[f.of_job(f.job + at) for f in changes.finals for at in range(f.count)],
    )


class RangeSlots:
    """Stands between the agent and the fake keepers, and does for ranges what a slot does."""

    def __init__(self, party, report):
        self.party, self.world = party, party.world
        self._report = report
        self.runner = None
        self._ranges = {}  # as the agent knows them
        self._singles = {}  # what the keepers were given for them
        self._held = {}  # outcomes that it has yet to report
        self._started = set()

    def __getattr__(self, name):
        return getattr(self.runner, name)

    def start(self, assign, context):
        own = singles(assign)
        if assign.count > 1:
            self.world.note("a range is queued", assign.attempt)
            self._ranges[assign.attempt] = assign
            self._singles |= {each.attempt: each for each in own}
            self.party.later(MAX_WAIT_S, self._single_out, own)
        for each in own:
            self.runner.start(each, context)

    def stop(self, assign, stop_mode):
        if assign.count > 1:
            assert stop_mode == "withdraw"
            self._single_out([self._singles[each.attempt] for each in singles(assign)])
        else:
            self.runner.stop(self._singles.get(assign.attempt, assign), stop_mode)

    def signal(self, assign, signum):
        self.runner.signal(self._singles.get(assign.attempt, assign), signum)

    def _range_of(self, attempt):
        found = (r for r in self._ranges.values() if 0 <= attempt - r.attempt < r.count)
        return next(found, None)

    def _split_at(self, attempt):
        if (whole := self._range_of(attempt)) and whole.attempt < attempt:
            count = attempt - whole.attempt
            halves = part(whole, 0, count), part(whole, count, whole.count)
            del self._ranges[whole.attempt]
            self._ranges |= {each.attempt: each for each in halves if each.count > 1}
            self.runner.session.on_split(Split(*halves))

    def _single_out(self, own):
        if self._range_of(own[-1].attempt):
            self.runner.stop(own[-1], "withdraw")
        self._send_held()
        for each in own:
            if self._range_of(each.attempt):
                self.world.note("a call is singled out", each.attempt)
                self._split_at(each.attempt + 1)
            if each.attempt in self._started:
                self._started.remove(each.attempt)
                self._report(ap.Started(each.attempt))

    def _send_held(self):
        while self._held:
            first = stop = min(self._held)
            whole = self._range_of(first)
            while stop in self._held and stop < (
                whole.attempt + whole.count if whole else first + 1
            ):
                stop += 1
            self._split_at(stop)
            own = [self._held.pop(each) for each in range(first, stop)]
            if self._ranges.pop(first, None):
                outcome = Outcome(own[0].wall_s, values=[each.value for each in own])
                outcome.walls_s = [each.wall_s for each in own]
                self.world.note("a range has run", first)
                self._report(ap.Finished(first, outcome, count=len(own)))
            else:
                self._report(ap.Finished(first, own[0]))

    def on_report(self, report):
        if type(report) is ap.Returned:
            self._on_returned(report.attempts)
            return
        attempt = report.attempt
        whole = self._range_of(attempt)
        if whole and type(report) is ap.Started:
            self._started.add(attempt)
            return
        if type(report) is ap.Finished:
            self._started.discard(attempt)
            if whole and not (report.outcome.reason or report.outcome.stdout):
                self._held[attempt] = report.outcome
                if attempt == whole.attempt + whole.count - 1:
                    self._send_held()
                return
        if self._held:
            self._send_held()
        self._split_at(attempt)
        self._split_at(attempt + 1)
        self._report(report)

    def _on_returned(self, ids):
        self._started.difference_update(ids)
        for each in ids:
            for edge, other in ((each, each - 1), (each + 1, each + 1)):
                if other not in ids:
                    self._split_at(edge)
        firsts = [each for each in ids if each in self._ranges or not self._range_of(each)]
        for each in firsts:
            self._ranges.pop(each, None)
        self._report(ap.Returned(firsts))
        self._send_held()
