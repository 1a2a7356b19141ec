"""What a node's reports mean for ranges of calls. It may have split them elsewhere than we have."""

from msgspec import structs

from sexton.core import attempts, call_ranges, grants, jobs, lanes, ledger
from sexton.core.events import Isolate, RangeReported
from sexton.core.state import Attempt, ClusterState
from sexton.core.transitions import move
from sexton.model import range_events
from sexton.model.jobs import Outcome
from sexton.protocol.agent import Cleaned


def on_isolate(cluster: ClusterState, event: Isolate) -> None:
    for span in event.spans:
        call_ranges.isolate_attempts(cluster, cluster.nodes[event.node], *span)


def on_reported(cluster: ClusterState, event: RangeReported) -> None:
    report, node = event.report, cluster.nodes[event.node]
    first = report.attempt
    for attempt in call_ranges.attempts_within(node, first, first + report.count - 1):
        if isinstance(report, Cleaned):
            grants.on_cleaned(cluster, Cleaned(attempt.id, report.error))
            continue
        outcome, start = report.outcome, attempt.id - first
        is_plain = outcome.values and not (
            outcome.reason or report.housekeeping or attempt.stopping
        )
        if is_plain and attempt.count > 1 and attempt.granted:
            is_whole = attempt.count == report.count
            own = outcome if is_whole else outcome.part(start, start + attempt.count)
            _succeed(cluster, attempt, own)
            continue
        for at, each in enumerate(call_ranges.one_by_one(cluster, attempt), start):
            own = (
                outcome.part(at, at + 1) if at == 0 or outcome.values else _without_output(outcome)
            )
            single = structs.replace(report, attempt=each.id, outcome=own, count=1)
            attempts.on_finished(cluster, single)


def _without_output(outcome: Outcome) -> Outcome:
    """Its files are named for the first attempt."""
    return structs.replace(outcome, stdout=b"", stderr=b"")


def _succeed(cluster: ClusterState, attempt: Attempt, outcome: Outcome) -> None:
    job, lane = attempt.job, attempt.lane
    assert job
    if lane.lane_key:
        lanes.measure(cluster, lane.lane_key, outcome.wall_s, attempt.count)
    attempt.began, attempt.job = True, None
    job.attempts += 1
    move(cluster, job, "start")
    grant = ledger.grant_detail(attempt.need, ())
    cluster.log(range_events.ran(job.id, attempt.id, lane.node.name, outcome, grant))
    lane.node.grants += job.count - 1
    jobs.end(cluster, job, "succeed", None, outcome, lane.node.name)
    grants.finish_housekeeping(cluster, attempt)
