"""Hands out the events that a timeline is drawn from, at a bounded cost for each query.

The rows go as they are stored. Making bands of them is left to the client's own process.
"""

import time

from sexton.controller.requests.context import ReadContext
from sexton.controller.views import View
from sexton.core.state import Attempt
from sexton.model import resources
from sexton.protocol.client import ListTimelineEvents

MAX_EVENTS = 4000
_SCANNED = 10 * MAX_EVENTS


def answer(ctx: ReadContext, query: ListTimelineEvents) -> View:
    """`upto` is the last event that it covers. After a skip, `held` has the grants of now."""
    journal, after = ctx.journal, query.after
    last = journal.last_event
    if query.recent:
        first, upto = max(after, last - _SCANNED), last
    else:
        first, upto = after, min(last, after + _SCANNED)
    rows = journal.timeline_events(first, upto, MAX_EVENTS, query.recent)
    full = len(rows) == MAX_EVENTS
    skipped = query.recent and (full or first > after)
    attempts = ctx.cluster.attempts.values() if skipped else ()
    return {
        "time": time.time(),
        "upto": rows[-1][0] if full and not query.recent else upto,
        "last": last,
        "moments": rows,
        "held": [_held(each) for each in attempts if each.granted] if skipped else None,
        "sizes": {
            node.name: resources.show(node.total)["cpus"]
            for node in ctx.cluster.nodes.values()
            if skipped and node.presence in ("connected", "away")
        },
    }


def _held(attempt: Attempt) -> tuple[int, str, int, str, str, float]:
    node = attempt.lane.node
    if attempt.id in node.stuck:
        kind = "stuck"
    elif attempt.phase == "running" and attempt.began:
        kind = "stopping" if attempt.stopping else "running"
    else:
        kind = "housekeeping" if attempt.phase == "housekeeping" else "held"
    known_as = attempt.shown_id
    name = attempt.job.name[:200] if attempt.job else ""
    return (
        known_as,
        node.name,
        attempt.job_id,
        name,
        kind,
        resources.show_need(attempt.need)["cpus"],
    )
