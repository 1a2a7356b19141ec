"""Answers what clients ask about pilots."""

from collections.abc import Callable
from typing import Any

from sexton.controller.controller import Chore, Controller
from sexton.controller.requests.selections import BadQuestion
from sexton.core import pilots
from sexton.core.events import PilotAdded, PilotStopRequested
from sexton.model.pilots import Pilot
from sexton.protocol import client as cp

MOST_PILOTS = 1000


def _find(controller: Controller, pilot_id: int) -> Pilot:
    if pilot := controller.world.pilots.get(pilot_id):
        return pilot
    raise BadQuestion(f"there is no pilot {pilot_id}")


def _add(controller: Controller, question: cp.AddPilot) -> dict[str, Any]:
    world = controller.world
    if controller.closing or controller.trouble:
        raise BadQuestion(controller.trouble or "the service is going down")
    wanted = [question.request, *(p.request for p in world.live_pilots.values() if not p.parent)]
    if sum(each.most for each in wanted) > MOST_PILOTS:
        raise BadQuestion(f"there can be at most {MOST_PILOTS:,} pilots at a time")
    try:
        controller.need_fleet()
    except (OSError, RuntimeError) as error:
        raise BadQuestion(f"cannot make the keys for pilots: {error}") from None
    pilot_id = pilots.next_id(world)
    controller.apply(PilotAdded(question.request, controller.owner))
    return pilots.view(world.pilots[pilot_id])


def _await(controller: Controller, question: cp.AwaitPilots) -> Chore:
    world = controller.world
    ids = list(world.live_pilots) if question.pilots is None else question.pilots
    chosen = [_find(controller, each) for each in ids]
    controller.apply(PilotStopRequested(question.verb, ids))
    while any(each in world.live_pilots for each in ids):
        yield False
    return list(map(pilots.view, chosen))


def _read_log(controller: Controller, question: cp.ReadPilotLog) -> bytes:
    """That of an automatic request is its last pilots'."""
    pilot, harbour = _find(controller, question.pilot), controller.need_fleet().harbour
    if not pilot.request.auto:
        return harbour.log(pilot.id) or b""
    made = [each for each in controller.world.pilots.values() if each.parent == pilot.id][-10:]
    return b"".join(b"pilot %d:\n%s" % (p.id, harbour.log(p.id, 1 << 16) or b"") for p in made)


ANSWERS: dict[type, Callable[[Controller, Any], Any]] = {
    cp.AddPilot: _add,
    cp.ListPilots: lambda controller, _: list(map(pilots.view, controller.world.pilots.values())),
    cp.AwaitPilots: _await,
    cp.ReadPilotLog: _read_log,
}
