"""The decisions: what runs where, what a report means, and when resources are free.

`apply` takes an event and the time, and returns effects. It reads no clock, file or socket, so the
same events always give the same effects, and a race can be tested as a list of events. What it
changes gathers in `cluster.unsaved`, until the controller commits it.
"""

from collections.abc import Callable
from typing import Any

from sexton.core import (
    actors,
    attempts,
    autoscale,
    events,
    grants,
    groups,
    jobs,
    lanes,
    lending,
    nodes,
    pilots,
    placement,
    range_reports,
    ranges,
    records,
    repairs,
    submit,
)
from sexton.core.state import ClusterState
from sexton.core.stop import (
    on_owner_died,
    on_signal_requested,
    on_stop_requested,
    stop_failing_groups,
)
from sexton.model.records import Snapshot
from sexton.protocol import agent as ap

__all__ = ["ClusterState", "apply"]

_HANDLERS: dict[type, Callable[[ClusterState, Any], None]] = {
    Snapshot: records.on_restored,
    events.Submitted: submit.on_submitted,
    events.FoundForGroup: groups.on_found,
    events.Supplied: jobs.on_supplied,
    events.EndRanges: ranges.on_end_ranges,
    events.StopRequested: on_stop_requested,
    events.OwnerDied: on_owner_died,
    events.SignalRequested: on_signal_requested,
    events.NodeJoined: pilots.on_node_joined,
    events.NodeHeard: nodes.on_heard,
    events.NodeAway: nodes.on_away,
    events.NodeLeaving: pilots.on_node_leaving,
    events.NodeGone: nodes.on_gone,
    events.DrainRequested: nodes.on_drain_requested,
    events.EndedAfterLoss: nodes.on_ended_after_loss,
    events.Tick: nodes.on_tick,
    events.HousekeepingKilled: grants.on_housekeeping_killed,
    events.EventLogged: repairs.on_event_logged,
    events.NodeRecounted: repairs.on_recounted,
    events.SharedRecounted: repairs.on_shared_recounted,
    events.GroupRecounted: repairs.on_group_recounted,
    events.AttemptReclaimed: repairs.on_reclaimed,
    events.PilotAdded: pilots.on_added,
    events.PilotSubmitted: pilots.on_submitted,
    events.PilotRefused: pilots.on_refused,
    events.PilotPolled: pilots.on_polled,
    events.PilotStopRequested: pilots.on_stop_requested,
    events.Scale: autoscale.on_scale,
    events.LendRequested: lending.on_lend_requested,
    events.NodeResized: nodes.on_resized,
    events.NodeShort: nodes.on_short,
    events.Place: placement.on_place,
    events.Isolate: range_reports.on_isolate,
    events.RangeReported: range_reports.on_reported,
    ap.Started: attempts.on_started,
    ap.Serving: actors.on_serving,
    ap.NotServing: actors.on_not_serving,
    ap.Stopping: attempts.on_stopping,
    ap.Stuck: attempts.on_stuck,
    ap.Signalled: attempts.on_signalled,
    ap.Exited: lanes.on_exited,
    ap.Finished: attempts.on_finished,
    ap.Returned: attempts.on_returned,
    ap.Cleaned: grants.on_cleaned,
}


def apply(cluster: ClusterState, event: events.Event, now: float) -> list[events.Effect]:
    """`now` is on a clock that never jumps. A report must come from the attempt's own node."""
    effects = cluster.effects = []
    cluster.now = now
    _HANDLERS[type(event)](cluster, event)
    while cluster.orphans or cluster.failing_groups or cluster.due_gates or cluster.ended_actors:
        orphans, cluster.orphans = cluster.orphans, []
        on_stop_requested(cluster, events.StopRequested("cancel", orphans))
        stop_failing_groups(cluster)
        jobs.open_gates(cluster)
        jobs.fail_calls_of_ended_actors(cluster)
    if cluster.lenders:
        lending.rebalance(cluster)
    return effects
