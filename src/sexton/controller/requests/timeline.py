"""Hands out the events that a timeline is drawn from, at a bounded cost for each question.

The rows go as they are stored. Making bands of them is left to the client's own process.
"""

import time
from typing import TYPE_CHECKING, cast

from sexton.controller.controller import Controller
from sexton.controller.requests.selections import BadRequest
from sexton.controller.views import View
from sexton.core.state import Attempt
from sexton.model import resources
from sexton.protocol.client import ListTimelineEvents

if TYPE_CHECKING:  # a pool with no journal need not load SQLite
    from sexton.journal.writer import Journal

MAX_MOMENTS = 4000
_SCANNED = 10 * MAX_MOMENTS


def answer(controller: Controller, query: ListTimelineEvents) -> View:
    """`upto` is the last event that it covers. After a skip, `held` has the grants of now."""
    journal, after = cast("Journal", controller.history), query.after
    if not journal.durable:
        raise BadRequest("only a pool with a state directory keeps a timeline")
    last = journal.last_event
    if query.recent:
        first, upto = max(after, last - _SCANNED), last
    else:
        first, upto = after, min(last, after + _SCANNED)
    rows = journal.moments(first, upto, MAX_MOMENTS, query.recent)
    full = len(rows) == MAX_MOMENTS
    skipped = query.recent and (full or first > after)
    attempts = controller.cluster.attempts.values() if skipped else ()
    return {
        "time": time.time(),
        "upto": rows[-1][0] if full and not query.recent else upto,
        "last": last,
        "moments": rows,
        "held": [_held(each) for each in attempts if each.granted] if skipped else None,
        "sizes": {
            node.name: resources.show(node.total)["cpus"]
            for node in controller.cluster.nodes.values()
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
    known_as = attempt.gang.id if attempt.gang else attempt.id
    name = attempt.job.name[:200] if attempt.job else ""
    return (
        known_as,
        node.name,
        attempt.job_id,
        name,
        kind,
        resources.show_need(attempt.need)["cpus"],
    )
