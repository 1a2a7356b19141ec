"""Finds the jobs that a client names by ids, ranges and states."""

from collections.abc import Iterator

from sexton.controller.requests.context import BadRequest, ReadContext
from sexton.journal.interface import JobRow
from sexton.model.jobs import FINAL
from sexton.protocol.client import Selection


def _spans(ctx: ReadContext, selection: Selection) -> list[tuple[int, int]]:
    """In order, and with no id twice."""
    last = ctx.cluster.last_job
    spans: list[tuple[int, int]] = []
    for first, end in sorted([(1, last)] if selection.ranges is None else selection.ranges):
        if spans and first <= spans[-1][1] + 1:
            spans[-1] = spans[-1][0], max(spans[-1][1], min(end, last))
        elif first <= min(end, last):
            spans.append((max(first, 1), min(end, last)))
    return spans


def one(ctx: ReadContext, job_id: int) -> JobRow:
    if job := ctx.cluster.jobs.get(job_id):
        return JobRow(job.id, job.name, None)
    for page in ctx.journal.pages(max(job_id, 1), job_id, None):
        if page:
            return page[0]
    if not 0 < job_id <= ctx.cluster.last_job:
        raise BadRequest(f"there is no job {job_id}")
    raise BadRequest(ctx.journal.why_missing(job_id))


def check(ctx: ReadContext, selection: Selection) -> None:
    """Each id must name a job, and each range at least one."""
    for first, last in () if selection.lenient else selection.ranges or ():
        if first == last:
            one(ctx, first)
        elif not any(ctx.journal.pages(max(first, 1), last, None)):
            raise BadRequest(f"there is no job from {first} to {last}")


def pages(ctx: ReadContext, selection: Selection, after: int = 0) -> Iterator[list[JobRow]]:
    """Take each page in a step of an operation, when all is committed."""
    jobs, states = ctx.cluster.jobs, selection.states
    for first, last in _spans(ctx, selection):
        for page in ctx.journal.pages(max(first, after + 1), last, states):
            yield [row for row in page if row.final or not states or jobs[row.id].state in states]


def live(ctx: ReadContext, selection: Selection) -> list[int]:
    jobs, states = ctx.cluster.jobs, selection.states
    if states and FINAL.issuperset(states):
        return []
    found: list[int] = []
    for first, last in _spans(ctx, selection):
        if last - first < len(jobs):
            found += filter(jobs.__contains__, range(first, last + 1))
        else:
            found += [each for each in jobs if first <= each <= last]
    return [each for each in found if jobs[each].state in states] if states else found


def as_ranges(ids: list[int]) -> list[list[int]]:
    ranges: list[list[int]] = []
    for each in ids:
        if ranges and ranges[-1][1] + 1 == each:
            ranges[-1][1] = each
        else:
            ranges.append([each, each])
    return ranges
