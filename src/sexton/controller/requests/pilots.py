"""Answers what clients ask about pilots."""

import os
import sys
from typing import Any

from msgspec import structs

from sexton.contain import spawn
from sexton.contain.containment import MARK_PREFIX
from sexton.controller.operations import Operation
from sexton.controller.requests.context import BadRequest, ReadContext, RequestContext
from sexton.core import pilots
from sexton.core.events import PilotAdded, PilotStopRequested
from sexton.model.pilots import PilotRecord, PilotSpec
from sexton.protocol import client as cp

MAX_PILOTS = 1000


def _find(ctx: ReadContext, pilot_id: int) -> PilotRecord:
    if pilot := ctx.cluster.pilots.get(pilot_id):
        return pilot
    raise BadRequest(f"there is no pilot {pilot_id}")


def _as_if_asked_here(request: PilotSpec) -> PilotSpec:
    """The engine runs on this machine, where a laptop's PATH or interpreter would not serve."""
    env = {k: v for k, v in os.environb.items() if not k.startswith(MARK_PREFIX.encode())}
    request = structs.replace(request, env=env)
    if not os.path.isdir(request.cwd):
        request.cwd = os.path.expanduser(b"~")
    if request.own_python:
        request.command = list(map(os.fsencode, spawn.argv(spawn.PILOT_GUARD)))
        request.python = "{}.{}".format(*sys.version_info)
    return request


def add(ctx: RequestContext, query: cp.AddPilot) -> dict[str, Any]:
    cluster = ctx.cluster
    if ctx.lifecycle.closing or ctx.journal_error:
        raise BadRequest(ctx.journal_error or "the service is going down")
    wanted = [query.request, *(p.request for p in cluster.live_pilots.values() if not p.parent)]
    if sum(each.most for each in wanted) > MAX_PILOTS:
        raise BadRequest(f"there can be at most {MAX_PILOTS:,} pilots at a time")
    try:
        ctx.pilot_manager()
    except (OSError, RuntimeError) as error:
        raise BadRequest(f"cannot make the keys for pilots: {error}") from None
    pilot_id = pilots.next_id(cluster)
    request = query.request if query.shares_files else _as_if_asked_here(query.request)
    ctx.apply(PilotAdded(request, ctx.lifecycle.owner))
    return pilots.view(cluster.pilots[pilot_id])


def list_pilots(ctx: ReadContext, _: cp.ListPilots) -> list[dict[str, Any]]:
    return list(map(pilots.view, ctx.cluster.pilots.values()))


def stop(ctx: RequestContext, query: cp.AwaitPilots) -> Operation:
    cluster = ctx.cluster
    ids = list(cluster.live_pilots) if query.pilots is None else query.pilots
    chosen = [_find(ctx, each) for each in ids]
    ctx.apply(PilotStopRequested(query.stop_mode, ids))
    while any(each in cluster.live_pilots for each in ids):
        yield False
    return list(map(pilots.view, chosen))


def read_log(ctx: ReadContext, query: cp.ReadPilotLog) -> bytes:
    """That of an automatic request is its last pilots'."""
    from sexton.controller.pilots import files  # it is slow to import

    pilot = _find(ctx, query.pilot)
    root = ctx.pilots_directory()
    if not pilot.request.auto:
        return files.read_log(f"{root}/{pilot.id}") or b""
    made = [each.id for each in ctx.cluster.pilots.values() if each.parent == pilot.id][-10:]
    logs = ((each, files.read_log(f"{root}/{each}", 1 << 16) or b"") for each in made)
    return b"".join(b"pilot %d:\n%s" % each for each in logs)
