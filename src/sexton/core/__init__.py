"""The decisions: what runs where, what a report means, and when resources are free.

`apply` takes an event and returns effects. It reads no clock, file or socket, so the same events
always give the same effects, and a race can be tested as a list of events.
"""

from collections.abc import Callable
from typing import Any

from sexton.core import attempts, placement, requests
from sexton.core.events import Effect, Event, NodeJoined, Place, StopRequested, Submitted
from sexton.core.state import World
from sexton.model.messages import Finished, Returned, Started, Stopping, Stuck

__all__ = ["World", "apply"]

_HANDLERS: dict[type, Callable[[World, Any], None]] = {
    Submitted: requests.on_submitted,
    StopRequested: requests.on_stop_requested,
    NodeJoined: placement.on_node_joined,
    Place: placement.on_place,
    Started: attempts.on_started,
    Stopping: attempts.on_stopping,
    Stuck: attempts.on_stuck,
    Finished: attempts.on_finished,
    Returned: attempts.on_returned,
}


def apply(world: World, event: Event) -> list[Effect]:
    effects = world.effects = []
    _HANDLERS[type(event)](world, event)
    return effects
