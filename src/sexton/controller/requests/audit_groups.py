"""Counts each group's jobs anew, from the live ones and the journal's rows, for the audit."""

from collections import Counter, defaultdict
from collections.abc import Generator

from sexton.controller.requests.context import RequestContext
from sexton.core.events import GroupRecounted
from sexton.journal.interface import PAGE
from sexton.model.jobs import FINAL, STATES, State

_QUICK_ROWS = 10 * PAGE  # so many are counted in one step


def run(ctx: RequestContext, *, fix: bool, with_history: bool) -> Generator[bool, None, list[str]]:
    """Returns a sentence for each group that is miscounted."""
    found = _check_live(ctx, fix)
    after, rows = (0, ""), 0
    while with_history and (page := ctx.journal.groups(after, PAGE)):
        after = page[-1].first_origin, page[-1].name
        for name in (each.name for each in page):
            if rows > _QUICK_ROWS:
                rows = 0
                yield True
            record = ctx.group(name)
            counted = ctx.journal.count_ended(record, record.size) if record else None
            if record and counted is not None:
                rows += record.size + 10
                real = {state: counted[state] for state in STATES if state in FINAL}
                if text := _difference(name, record.ended, real):
                    found.append(text)
                    if fix:
                        ctx.apply(GroupRecounted(record, real))
    return found


def _check_live(ctx: RequestContext, fix: bool) -> list[str]:
    cluster, found = ctx.cluster, []
    counted: defaultdict[object, Counter[State]] = defaultdict(Counter)
    placed: Counter[object] = Counter()
    for job in cluster.jobs.values() if cluster.groups else ():
        counted[job.group][job.state] += job.count
        placed[job.group] += job.count * (job.attempt is not None)
    for of in cluster.ranges.values():
        counted[of.group][of.state] += of.record.size()
    for name, group in list(cluster.groups.items()):
        real = {state: counted[group][state] for state in STATES if state not in FINAL}
        text = _difference(name, group.counts, real)
        if not text and (group.placed, group.live) != (placed[group], sum(real.values())):
            text = f"group {name} has miscounted the jobs that are live or on nodes"
        if text:
            found.append(text)
            if fix:
                ctx.apply(GroupRecounted(group.record, real, placed[group]))
    return found


def _difference(name: str, counts: dict[State, int], real: dict[State, int]) -> str:
    for state, count in real.items():
        if counts.get(state, 0) != count:
            return f"group {name} counts {counts.get(state, 0):,} {state}, but has {count:,}"
    return ""
