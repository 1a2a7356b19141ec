"""Finds the jobs that a client names by ids, ranges, states, group and params.

A job of a range that is not yet made has no row in the journal, so the core answers for it.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from sexton.controller.requests.context import BadRequest, ReadContext
from sexton.core import unmade
from sexton.core.state import ClusterState, RangeState
from sexton.journal.interface import PAGE, Filter, JobRow
from sexton.model.groups import GroupRecord, Span, decode_params, fold, merged
from sexton.model.jobs import FINAL, State
from sexton.model.tasks import CallRange
from sexton.protocol.client import Selection


class LiveJobs(NamedTuple):
    ids: list[int]
    unmade: list[Span]
    calls: list[Span]  # in ranges

    def spans(self) -> list[Span]:
        return merged([*((each, each) for each in self.ids), *self.unmade, *self.calls])


def find_group(ctx: ReadContext, name: str) -> GroupRecord:
    if record := ctx.group(name):
        return record
    newest = ", ".join(each.name for each in ctx.journal.groups((0, ""), -5)[::-1])
    known = f"the newest are {newest}" if newest else "there are none"
    raise BadRequest(f"there is no group {name!r}; {known}")


def _spans(ctx: ReadContext, selection: Selection) -> list[Span]:
    """Of ids or, for a selection by input, of origins."""
    low, high = 1, ctx.cluster.last_job
    spans = [(low, high)] if selection.ranges is None else selection.ranges
    if selection.by_input:
        retries = (span for span in spans if span[0] > 1)  # or else it holds their origins too
        spans = spans + [(n, n) for span in retries for n in ctx.journal.origins(*span)]
    if selection.group is not None and (group := ctx.group(selection.group)):
        low, high = group.first_origin, group.last_origin if selection.by_input else high
    return merged((max(first, low), min(last, high)) for first, last in spans)


class _Where:
    """A job must have each param that is named, with one of the values given for it."""

    def __init__(self, selection: Selection) -> None:
        self.values: defaultdict[str, set[str]] = defaultdict(set)
        for name, value in selection.where:
            self.values[name].add(value)

    def matches(self, encoded: bytes) -> bool:
        if not self.values:
            return True
        params = decode_params(encoded)
        if not params.keys() >= self.values.keys():
            folded = {fold(name): value for name, value in params.items()}
            params = {name: params.get(name, folded.get(fold(name), "\0")) for name in self.values}
        return all(params[name] in values for name, values in self.values.items())


def _unmade(ctx: ReadContext, selection: Selection, span: Span) -> list[tuple[Span, RangeState]]:
    """The selected jobs in the span that are not yet made, in order."""
    found: list[tuple[Span, RangeState]] = []
    for of in ctx.cluster.ranges.values():
        record = of.record
        if selection.group not in (None, of.group.record.name):
            continue
        if selection.states and of.state not in selection.states:
            continue
        spans = [span]
        if selection.where:
            if any(name != "1" for name, _ in selection.where):
                continue
            places = {record.numbers.index_of(value) for _, value in selection.where}
            ids = (record.pattern.id + place for place in places if place is not None)
            spans = [(each, each) for each in ids if span[0] <= each <= span[1]]
        found += ((part, of) for each in spans for part in unmade.within(of, *each))
    return sorted(found, key=lambda each: each[0])


def _unmade_row(of: RangeState, job_id: int) -> JobRow:
    name, params = unmade.name_and_params(of, job_id)
    position = of.record.pattern.position + job_id - of.record.pattern.id
    return JobRow(job_id, name, None, of.group.record.name, position, params)


def one(ctx: ReadContext, job_id: int) -> JobRow:
    if job := unmade.find(ctx.cluster, job_id):
        return JobRow(
            job.id, job.name, None, job.options.group, job.position, job.params, job.origin
        )
    if rows := ctx.journal.page(job_id, job_id, Filter())[0]:
        return rows[0]
    if not 0 < job_id <= ctx.cluster.last_job:
        raise BadRequest(f"there is no job {job_id}")
    raise BadRequest(ctx.journal.why_missing(job_id))


def retried(ctx: ReadContext, ids: Collection[int]) -> dict[int, int]:
    """For each of these jobs that was retried, its last retry."""
    unsaved = ctx.cluster.unsaved.replacements
    found = ctx.journal.retried(ids) | {n: unsaved[n].retry for n in ids if n in unsaved}
    pending = dict(found)
    while pending:
        later = ctx.journal.retried(pending.values())
        later |= {n: unsaved[n].retry for n in pending.values() if n in unsaved}
        # In version 0.1.0 a retry could find an earlier job under its key. That ends a chain.
        pending = {job: later[n] for job, n in pending.items() if later.get(n, 0) > n}
        found |= pending
    return found


def latest(ctx: ReadContext, job_id: int) -> int:
    return retried(ctx, [job_id]).get(job_id, job_id)


def check(ctx: ReadContext, selection: Selection) -> None:
    """The group must exist, each id must name a job, and each range at least one."""
    if selection.lenient:
        return
    if selection.group is not None:
        find_group(ctx, selection.group)
    for first, last in selection.ranges or ():
        if first == last:
            one(ctx, first)
        elif not any(pages(ctx, Selection([(first, last)]))):
            raise BadRequest(f"there is no job from {first} to {last}")


def _is_in(states: list[State], row: JobRow, cluster: ClusterState) -> bool:
    final = row.final
    if final is None:
        job = cluster.holding(row.id)
        return job is not None and job.state in states
    return final.state in states or final.reason == "preempted"


def pages(
    ctx: ReadContext, selection: Selection, after: int = 0, *, skip_alike: bool = False
) -> Iterator[list[JobRow]]:
    """Take each page in a step of an operation, when all is committed.

    With `skip_alike`, one job stands for those that follow it and are not yet made.
    """
    states, where = selection.states, _Where(selection)
    wanted = Filter(states, selection.group, selection.by_input)
    if states and selection.preempted:
        wanted = wanted._replace(states=[*states, "cancelled"])
    for first, last in _spans(ctx, selection):
        first = max(first, after + 1)
        while first <= last:
            ahead = _unmade(ctx, selection, (first, last))
            if ahead and ahead[0][0][0] == first:
                (_, end), of = ahead[0]
                end = end if skip_alike else min(end, first + PAGE - 1)
                rows = [
                    _unmade_row(of, n) for n in range(first, 1 + (first if skip_alike else end))
                ]
            else:
                rows, end = ctx.journal.page(first, ahead[0][0][0] - 1 if ahead else last, wanted)
                if states:
                    rows = [row for row in rows if _is_in(states, row, ctx.cluster)]
                if selection.where:
                    rows = [row for row in rows if where.matches(row.params)]
            yield rows
            first = end + 1


def live(ctx: ReadContext, selection: Selection) -> LiveJobs:
    """It reads the journal only for a selection by input, or of a group with no live job."""
    jobs, states, where = ctx.cluster.jobs, selection.states, _Where(selection)
    if states and FINAL.issuperset(states):
        return LiveJobs([], [], [])
    spans = _spans(ctx, selection)

    def is_within(number: int) -> bool:
        at = bisect(spans, number, key=lambda span: span[0])
        return bool(at) and number <= spans[at - 1][1]

    if sum(last - first + 1 for first, last in spans) < len(jobs) and not selection.by_input:
        found = [jobs[n] for first, last in spans for n in range(first, last + 1) if n in jobs]
    else:
        by_input = selection.by_input
        found = [job for job in jobs.values() if is_within((by_input and job.origin) or job.id)]
    ids = [
        job.id
        for job in found
        if job.count == 1
        and (not states or job.state in states)
        and selection.group in (None, job.options.group)
        and where.matches(job.params)
    ]
    rest = [part for span in spans for part, _ in _unmade(ctx, selection, span)]
    return LiveJobs(sorted(ids), rest, _live_calls(ctx, selection, spans))


def _live_calls(ctx: ReadContext, selection: Selection, spans: list[Span]) -> list[Span]:
    """The selected jobs in these spans that are in ranges of calls."""
    cluster, where, found = ctx.cluster, _Where(selection), list[Span]()
    firsts = cluster.call_ranges
    for low, high in spans if firsts else ():
        for first in firsts[max(0, bisect(firsts, low) - 1) : bisect(firsts, high)]:
            job = cluster.jobs[first]
            assert type(job.task) is CallRange
            ids = range(max(low, first), min(high + 1, first + job.count))
            is_in_state = not selection.states or job.state in selection.states
            if not (ids and is_in_state and selection.group in (None, job.options.group)):
                continue
            if selection.where:
                found += [(n, n) for n in ids if where.matches(job.task.params_at(n - first))]
            else:
                found.append((ids[0], ids[-1]))
    return merged(found)
