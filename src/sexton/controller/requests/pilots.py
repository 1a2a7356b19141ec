"""Answers what clients ask about pilots."""

from collections.abc import Callable
from typing import Any

from sexton.controller.controller import Controller, Operation
from sexton.controller.requests.selections import BadRequest
from sexton.core import pilots
from sexton.core.events import PilotAdded, PilotStopRequested
from sexton.model.pilots import PilotRecord
from sexton.protocol import client as cp

MAX_PILOTS = 1000


def _find(controller: Controller, pilot_id: int) -> PilotRecord:
    if pilot := controller.cluster.pilots.get(pilot_id):
        return pilot
    raise BadRequest(f"there is no pilot {pilot_id}")


def _add(controller: Controller, query: cp.AddPilot) -> dict[str, Any]:
    cluster = controller.cluster
    if controller.closing or controller.journal_error:
        raise BadRequest(controller.journal_error or "the service is going down")
    wanted = [query.request, *(p.request for p in cluster.live_pilots.values() if not p.parent)]
    if sum(each.most for each in wanted) > MAX_PILOTS:
        raise BadRequest(f"there can be at most {MAX_PILOTS:,} pilots at a time")
    try:
        controller.need_fleet()
    except (OSError, RuntimeError) as error:
        raise BadRequest(f"cannot make the keys for pilots: {error}") from None
    pilot_id = pilots.next_id(cluster)
    controller.apply(PilotAdded(query.request, controller.owner))
    return pilots.view(cluster.pilots[pilot_id])


def _await(controller: Controller, query: cp.AwaitPilots) -> Operation:
    cluster = controller.cluster
    ids = list(cluster.live_pilots) if query.pilots is None else query.pilots
    chosen = [_find(controller, each) for each in ids]
    controller.apply(PilotStopRequested(query.stop_mode, ids))
    while any(each in cluster.live_pilots for each in ids):
        yield False
    return list(map(pilots.view, chosen))


def _read_log(controller: Controller, query: cp.ReadPilotLog) -> bytes:
    """That of an automatic request is its last pilots'."""
    pilot, files = _find(controller, query.pilot), controller.need_fleet().files
    if not pilot.request.auto:
        return files.log(pilot.id) or b""
    made = [each for each in controller.cluster.pilots.values() if each.parent == pilot.id][-10:]
    return b"".join(b"pilot %d:\n%s" % (p.id, files.log(p.id, 1 << 16) or b"") for p in made)


ANSWERS: dict[type, Callable[[Controller, Any], Any]] = {
    cp.AddPilot: _add,
    cp.ListPilots: lambda controller, _: list(map(pilots.view, controller.cluster.pilots.values())),
    cp.AwaitPilots: _await,
    cp.ReadPilotLog: _read_log,
}
