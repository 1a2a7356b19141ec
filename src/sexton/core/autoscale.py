"""Automatic pilots: requested while jobs wait, and given back when idle.

A pilot that fails, or ends unused while the jobs that it was requested for still wait, counts
against its request. The gaps between requests then grow, and after a few it asks for no more.
"""

from msgspec import structs

from sexton.core import pilots, placement, prospects, queues
from sexton.core.events import Place, Scale
from sexton.core.state import Scaler, World
from sexton.model import resources
from sexton.model.jobs import UNIT
from sexton.model.pilots import Pilot
from sexton.model.records import Need

MOST_FAILURES = 3
_BACK_OFF_S = 2.0


def on_scale(world: World, _: Scale) -> None:
    ended, world.ended_children = world.ended_children, []
    requests = [each for each in world.live_pilots.values() if each.request.auto]
    if any(request.verb is None for request in requests):
        # A node may have joined in this very batch, and what it can take is no demand.
        placement.on_place(world, Place())
    for request in requests:
        scaler = world.scalers.setdefault(request.id, Scaler())
        for child in pilots.children(world, request):
            _watch(world, request, scaler, child)
        waiting, misfit = demand(world, request)
        for child in ended:
            if child.parent == request.id:
                _judge(world, request, scaler, child, bool(waiting))
        if request.verb is None:
            _scale(world, request, scaler, waiting, misfit)
    for gone in world.scalers.keys() - world.live_pilots.keys():
        del world.scalers[gone]


def _misfit(world: World, request: Pilot, need: Need) -> str:
    wanted = request.request
    if need.node is not None:
        return f"it is for the node {need.node}"
    if need.nodes > wanted.nodes * wanted.most:
        return f"it needs {need.nodes} nodes"
    if need.time_s and wanted.time_s and need.time_s >= prospects.USABLE * wanted.time_s:
        return f"its timeout of {need.time_s:g} s is too long for {wanted.time_s:g} s"
    if not resources.fits(need, prospects.size(world, request, need)):
        amounts = resources.show_need(need).items()
        return f"it needs {', '.join(f'{name}={n}' for name, n in amounts if n)}"
    return ""


def demand(world: World, request: Pilot) -> tuple[int, str]:
    """The CPUs that wait for such pilots, and why some job that waits would not fit one."""
    waiting, misfit = 0, ""
    enough = request.request.most * request.request.nodes * _node_cpus(world, request)
    for bucket in world.buckets.values():
        if queues.has_jobs(world, bucket):
            need = bucket.need
            why = _misfit(world, request, need)
            misfit = misfit or why
            cpus = need.cpus if need.nodes == 1 else max(need.cpus, _node_cpus(world, request))
            if not why:
                waiting += queues.count(world, bucket, 1 + enough // cpus) * cpus * need.nodes
    return waiting, misfit


def _node_cpus(world: World, request: Pilot) -> int:
    scaler = world.scalers.get(request.id)
    return scaler.total.cpus if scaler and scaler.total else request.request.agent.cpus or UNIT


def _watch(world: World, request: Pilot, scaler: Scaler, child: Pilot) -> None:
    nodes = pilots.nodes_of(world, child)
    if not nodes or child.verb:
        scaler.idle.pop(child.id, None)
        return
    scaler.total = nodes[0].total
    grants = sum(node.grants for node in nodes)
    if grants and not child.worked:
        child.worked, request.failures = True, 0
        pilots.tell(world, child)
    if any(node.attempts for node in nodes) or scaler.idle.get(child.id, (-1, 0))[0] != grants:
        scaler.idle[child.id] = grants, world.now
        return
    # One that has too little time left for what waits would only keep its successor out.
    spent = child.worked and any(bucket.need.time_s for bucket in world.parked)
    spent = spent and nodes[0].ends_at is not None and demand(world, request)[0] > 0
    if spent or world.now - scaler.idle[child.id][1] >= request.request.idle_s:
        pilots.stop(world, child, "drain", "too little time left" if spent else "idle")


def _judge(world: World, request: Pilot, scaler: Scaler, child: Pilot, waiting: bool) -> None:
    scaler.idle.pop(child.id, None)
    if child.worked:
        request.failures = 0
    elif child.state == "failed" or (waiting and child.reason in ("idle", "time limit")):
        request.failures += 1
        scaler.words = child.reason if child.state == "failed" else "it could run no job that waits"
        scaler.words = f"pilot {child.id}: {scaler.words}"
        scaler.not_before = world.now + _BACK_OFF_S * 2 ** (min(request.failures, 8) - 1)
    pilots.tell(world, request)


def _scale(world: World, request: Pilot, scaler: Scaler, waiting: int, misfit: str) -> None:
    wanted, live = request.request, pilots.children(world, request)
    paused = request.failures >= MOST_FAILURES
    if not paused and world.now >= scaler.not_before:
        node_cpus = _node_cpus(world, request)
        coming = sum(child.state == "pending" for child in live)
        nodes_coming = sum(map(pilots.nodes_to_come, live))
        # After a failure, one at a time until one works.
        most_coming = 1 if request.failures else wanted.most
        while len(live) < wanted.most and coming < most_coming:
            if nodes_coming * node_cpus >= waiting:
                break
            single = structs.replace(wanted, auto=False)
            live.append(Pilot(pilots.next_id(world), single, request.owner, request.id))
            pilots.add(world, live[-1])
            coming, nodes_coming = coming + 1, nodes_coming + wanted.nodes
    reason = "" if waiting or not misfit else f"a job waits that no such pilot could run: {misfit}"
    if request.failures:
        doing = f"paused after {request.failures} failures" if paused else "backing off"
        reason = f"{doing}: {scaler.words}" if scaler.words else request.reason
    running = any(child.state == "running" for child in live)
    state = "failed" if paused and not live else "running" if running else "pending"
    pilots.become(world, request, state, reason)  # type: ignore[arg-type]
