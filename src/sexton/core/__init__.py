"""The decisions: what runs where, what a report means, and when resources are free.

`apply` takes an event and the time, and returns effects. It reads no clock, file or socket, so the
same events always give the same effects, and a race can be tested as a list of events. What it
changes gathers in the world until `records.pending` hands it to the journal.
"""

from collections.abc import Callable
from typing import Any

from sexton.core import (
    attempts,
    autoscale,
    events,
    grants,
    lanes,
    lending,
    nodes,
    pilots,
    placement,
    records,
    repairs,
    submit,
)
from sexton.core.state import World
from sexton.protocol import agent as ap

__all__ = ["World", "apply"]

_HANDLERS: dict[type, Callable[[World, Any], None]] = {
    events.Restored: records.on_restored,
    events.Submitted: submit.on_submitted,
    events.StopRequested: submit.on_stop_requested,
    events.Abandoned: submit.on_abandoned,
    events.SignalRequested: submit.on_signal_requested,
    events.NodeJoined: pilots.on_node_joined,
    events.NodeHeard: nodes.on_heard,
    events.NodeAway: nodes.on_away,
    events.NodeLeaving: pilots.on_node_leaving,
    events.NodeGone: nodes.on_gone,
    events.DrainRequested: nodes.on_drain_requested,
    events.SettledLate: nodes.on_settled_late,
    events.Tick: nodes.on_tick,
    events.HousekeepingKilled: grants.on_housekeeping_killed,
    events.Noted: repairs.on_noted,
    events.Recounted: repairs.on_recounted,
    events.Reclaimed: repairs.on_reclaimed,
    events.PilotAdded: pilots.on_added,
    events.PilotHandedOver: pilots.on_handed_over,
    events.PilotRefused: pilots.on_refused,
    events.PilotSeen: pilots.on_seen,
    events.PilotStopRequested: pilots.on_stop_requested,
    events.Scale: autoscale.on_scale,
    events.LendRequested: lending.on_lend_requested,
    events.NodeResized: nodes.on_resized,
    events.Place: placement.on_place,
    ap.Started: attempts.on_started,
    ap.Stopping: attempts.on_stopping,
    ap.Stuck: attempts.on_stuck,
    ap.Signalled: attempts.on_signalled,
    ap.Exited: lanes.on_exited,
    ap.Finished: attempts.on_finished,
    ap.Returned: attempts.on_returned,
    ap.Cleaned: grants.on_cleaned,
}


def apply(world: World, event: events.Event, now: float) -> list[events.Effect]:
    """`now` is on a clock that never jumps. A report must come from the attempt's own node."""
    effects = world.effects = []
    world.now = now
    _HANDLERS[type(event)](world, event)
    while world.orphans:
        orphans, world.orphans = world.orphans, []
        submit.on_stop_requested(world, events.StopRequested("cancel", orphans))
    if world.lenders:
        lending.settle(world)
    return effects
