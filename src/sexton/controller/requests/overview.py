"""The service at a glance and its timeline, for `sexton top`, the web page and the report.

Each reads counters, the attempts that nodes hold and a bounded part of the journal, never the queue
or the history, so that its cost does not grow with the number of jobs.
"""

import time
from heapq import nsmallest
from itertools import chain, islice

from sexton.controller.requests.context import ReadContext, RequestContext
from sexton.controller.views import View
from sexton.core import explain, pilots, queues
from sexton.core.state import Attempt, ClusterState, JobState, NodeState
from sexton.journal.interface import PAGE
from sexton.model import resources
from sexton.model.jobs import FINAL
from sexton.protocol.client import ListTimelineEvents

MAX_ROWS = 100
MAX_EVENTS = 4000
_SCANNED = 10 * MAX_EVENTS
_MAX_NAMED = 16
_WINDOW_S = 30.0
_ENOUGH_ENDS = 50


def overview(ctx: ReadContext, query: object) -> View:
    """Each list is cut at MAX_ROWS, and `totals` has their full lengths."""
    cluster, now = ctx.cluster, time.time()
    view = ctx.status()
    rate = _rate(ctx, now) if isinstance(ctx, RequestContext) else None
    running, stuck, cleaning = _holders(cluster)
    nodes = [(explain.node_state(cluster, each), each) for each in cluster.nodes.values()]
    closed = [each for each in nodes if each[0][1] and (each[0][0] != "left" or each[1].stuck)]
    present = [each for each in nodes if each[1].presence in ("connected", "away")]
    failed = [p for p in islice(reversed(cluster.pilots.values()), 3) if p.state == "failed"]
    shown_pilots = [*cluster.live_pilots.values(), *failed]
    use = [resources.show(node.total) for _, node in present]
    free = [resources.show(node.free) for _, node in present]
    cpus = sum(each["cpus"] for each in use)
    coming = sum(each["unsubmitted"] for each in view["groups"] if each["jobs"]["running"])
    first, blocked = _first_in_queue(ctx)
    warm = [
        lane.attempts[0] for lanes in cluster.warm_lanes.values() for lane in lanes if lane.attempts
    ]
    actors = [each.serving for each in cluster.actors.values() if each.serving]
    devices = [(node, at) for _, node in present for at in range(node.info.gpus)]

    def oldest(attempts: list[Attempt], since: str) -> list[View]:
        first = nsmallest(MAX_ROWS, attempts, key=lambda each: each.id)
        return [_attempt(ctx, each, since, now) for each in first]

    def by_name(some: list[tuple[tuple[str, str | None], NodeState]]) -> list[View]:
        first = nsmallest(MAX_ROWS, some, key=lambda each: each[1].name)
        return [_node(node, *state) for state, node in first]

    return view | {
        "time": now,
        "total": sum(view["jobs"].values()),
        "live": cluster.live,
        "rate": rate,
        "time_left": (cluster.live + coming) / rate if rate and not blocked else None,
        "cpus": {"total": cpus, "used": round(cpus - sum(each["cpus"] for each in free), 4)},
        "node_counts": view["nodes"],
        "nodes": by_name(present),
        "closed_nodes": by_name(closed),
        "running": oldest(running, "start"),
        "stuck": oldest(stuck, "stuck"),
        "housekeeping": oldest(cleaning, "finish"),
        "pilots": list(map(pilots.view, shown_pilots[:MAX_ROWS])),
        "actors": oldest(actors, "start"),
        "warm_workers": oldest(warm, "finish"),
        "gpus": [_device(*each) for each in devices[:MAX_ROWS]],
        "next": first or blocked,
        "blocked": blocked,
        "totals": {
            "nodes": len(present),
            "closed_nodes": len(closed),
            "running": len(running),
            "stuck": len(stuck),
            "housekeeping": len(cleaning),
            "pilots": len(shown_pilots),
            "actors": len(actors),
            "warm_workers": len(warm),
            "gpus": len(devices),
        },
    }


def _holders(cluster: ClusterState) -> tuple[list[Attempt], list[Attempt], list[Attempt]]:
    """One attempt for each job that runs, and one for each node that is stuck or being cleaned."""
    running: dict[int, Attempt] = {}
    stuck, cleaning = [], []
    for node in cluster.nodes.values():
        for each in node.attempts.values():
            if not each.granted or (each.is_warm and each.id not in node.stuck):
                continue
            if each.id in node.stuck:
                stuck.append(each)
            elif each.phase != "running":
                cleaning.append(each)
            elif each.job and each.job.state in ("running", "stopping"):
                running.setdefault(each.job_id, each)
    return list(running.values()), stuck, cleaning


def _attempt(ctx: ReadContext, attempt: Attempt, since: str, now: float) -> View:
    job, node = ctx.cluster.jobs.get(attempt.job_id), attempt.lane.node
    began = ctx.journal.event_times(attempt.job_id).get(since)
    ranks = attempt.gang.ranks if attempt.gang else [attempt]
    if attempt.is_warm and attempt.id not in node.stuck:
        state = "idle"
    elif attempt.phase != "running":
        state = "housekeeping" if attempt.phase == "housekeeping" else "held"
    else:
        state = job.state if job else "stopping"
    return {
        "id": attempt.job_id,
        "name": job.name if job else None,
        "state": state,
        "node": node.name,
        "nodes": len(ranks),
        "on": [each.lane.node.name for each in ranks[:_MAX_NAMED]],
        "gpus": attempt.devices,
        "resources": resources.show_need(attempt.need),
        "age": None if began is None else max(0.0, now - began),
        "pids": node.stuck.get(attempt.id, ()),
    }


def _device(node: NodeState, index: int) -> View:
    def kind(each: Attempt) -> str:
        if each.need.warm or each.phase != "running":
            return "warm worker" if each.need.warm else "housekeeping"
        return "actor" if each.job and each.job.options.is_actor else "job"

    held = (each for each in node.attempts.values() if each.granted and index in each.devices)
    holders = [{"id": each.job_id, "kind": kind(each)} for each in islice(held, _MAX_NAMED)]
    return {"node": node.name, "index": index, "holders": holders}


def _node(node: NodeState, state: str, reason: str | None) -> View:
    total, free = resources.show(node.total), resources.show(node.free)
    return {
        "name": node.name,
        "state": state,
        "reason": reason,
        "connected": node.presence == "connected",
        "pilot": node.info.pilot,
        "total": total,
        "used": {name: round(amount - free.get(name, 0), 4) for name, amount in total.items()},
        "jobs": sum(each.granted and each.phase == "running" for each in node.attempts.values()),
    }


def _first_in_queue(ctx: ReadContext) -> tuple[View | None, View | None]:
    """The first queued job that no node has been sent, and the first that no node can take."""
    cluster = ctx.cluster
    # The first places of a heap hold its least items, and these may be of jobs that have ended.
    unschedulable = (b for b in islice(cluster.unschedulable, 15) if queues.has_jobs(cluster, b))
    buckets = chain((each[2] for each in cluster.bucket_heap[:15]), unschedulable)
    sort_keys = chain.from_iterable(bucket.sort_keys[:63] for bucket in buckets)
    found = filter(None, (queues.job_at(cluster, sort_key) for sort_key in sort_keys))
    queued: list[JobState] = [job for job in found if job.state == "queued" and job.attempt is None]
    queued.sort(key=lambda each: each.sort_key)
    is_blocked = {
        need: explain.why_unschedulable(cluster, need) for need in {j.need for j in queued}
    }

    def first(blocked: bool) -> View | None:
        job = next((each for each in queued if bool(is_blocked[each.need]) == blocked), None)
        if job is None:
            return None
        why = ctx.journal_error and f"waits because {ctx.journal_error}"
        return {"id": job.id, "name": job.name, "why": why or explain.why_waiting(cluster, job)}

    return first(False), first(True)


def _rate(ctx: RequestContext, now: float) -> float | None:
    """Jobs a second, lately. Cancelled ones do not count: a queue is cancelled in an instant."""
    cluster, journal = ctx.cluster, ctx.journal
    samples = ctx.end_counts
    moment, ended = ctx.controller.loop.time(), journal.ended["done"] + journal.ended["failed"]
    if not cluster.jobs or (samples and ended < samples[-1][1]):
        samples.clear()
    if not cluster.jobs:
        return None
    while samples and samples[0][0] < moment - _WINDOW_S:
        samples.popleft()
    if not samples or samples[-1][0] < moment - 0.5:
        samples.append((moment, ended))
    then, before = samples[0]
    if ended - before >= _ENOUGH_ENDS and moment - then >= 0.5:
        return (ended - before) / (moment - then)
    return _rate_by_journal(ctx, now)


def _rate_by_journal(ctx: RequestContext, now: float) -> float | None:
    """For slow jobs, or a first look. What came before the service was last idle is another run."""
    journal = ctx.journal
    unmade = sum(each.record.size() for each in ctx.cluster.ranges.values())
    live, ends, since = ctx.cluster.live - unmade, 0, now
    for _, when, entry in reversed(journal.events(None, max(0, journal.last_event - PAGE))):
        since = when
        ends += entry.type in ("done", "failed")
        live += (entry.type in FINAL) - (entry.type == "submit")
        if not live:
            break
    return ends / (now - since) if ends and now > since else None


def timeline(ctx: ReadContext, query: ListTimelineEvents) -> View:
    """Events, which the client draws.

    `upto` is the last event that it covers. After a skip, `held` has the grants of now.
    `time` is 0 without a controller, as what is still held is not known to have run on.
    """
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
        "time": ctx.now() or 0,
        "upto": rows[-1][0] if full and not query.recent else upto,
        "last": last,
        "moments": rows,
        "held": [_held(each) for each in attempts if each.granted] if skipped else None,
        "sizes": {
            node.name: resources.show(node.total)["cpus"]
            for node in ctx.cluster.nodes.values()
            if skipped and node.is_present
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
    name = attempt.job.name[:200] if attempt.job else ""
    cpus = resources.show_need(attempt.need)["cpus"]
    return attempt.shown_id, node.name, attempt.job_id, name, kind, cpus
