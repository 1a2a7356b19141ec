"""Automatic pilots: requested while jobs wait, and given back when idle.

A pilot that fails, or ends unused while the jobs that it was requested for still wait, counts
against its request. The gaps between requests then grow, and after a few it asks for no more.
A failure that may pass does not count: a pilot that the engine cannot take now is itself submitted
again, for as long as jobs wait.
"""

from collections import Counter
from itertools import islice

from msgspec import structs

from sexton.core import pilots, placement, prospects, queues, shared
from sexton.core.events import Place, Scale
from sexton.core.state import AutoscaleState, Bucket, ClusterState, GroupState
from sexton.model import resources
from sexton.model.jobs import UNIT
from sexton.model.pilots import PilotRecord
from sexton.model.resources import Requirements

MAX_FAILURES = 3
_BACK_OFF_S = 2.0


def on_scale(cluster: ClusterState, _: Scale) -> None:
    ended, cluster.ended_children = cluster.ended_children, []
    requests = [each for each in cluster.live_pilots.values() if each.request.auto]
    if any(request.stop_mode is None for request in requests):
        # A node may have joined in this very batch, and what it can take is no demand.
        placement.on_place(cluster, Place())
    for request in requests:
        scaler = cluster.autoscalers.setdefault(request.id, AutoscaleState())
        for child in pilots.children(cluster, request):
            _stop_if_idle(cluster, request, scaler, child)
        waiting, why_unfit = demand(cluster, request)
        for child in ended:
            if child.parent == request.id:
                _count_ended(cluster, request, scaler, child, bool(waiting))
        if request.stop_mode is None:
            _scale(cluster, request, scaler, waiting, why_unfit)
    for gone in cluster.autoscalers.keys() - cluster.live_pilots.keys():
        del cluster.autoscalers[gone]


def _why_unfit(cluster: ClusterState, request: PilotRecord, need: Requirements) -> str:
    wanted = request.request
    if need.node is not None:
        return f"it is for the node {need.node}"
    if why := shared.why_never(cluster, need):
        return f"it {why}"
    if need.nodes > wanted.nodes * (1 if need.one_pilot else wanted.most):
        return f"it needs {need.nodes} nodes"
    if not prospects.has_time(wanted, need):
        return f"it needs {need.describe_time()}, which is too long for {wanted.time_s:g} s"
    if not resources.fits(need, prospects.size(cluster, request, need)):
        amounts = resources.show_need(need).items()
        return f"it needs {', '.join(f'{name}={n}' for name, n in amounts if n)}"
    return ""


def demand(cluster: ClusterState, request: PilotRecord) -> tuple[int, str]:
    """The CPUs that wait for such pilots, and why some job that waits would not fit one."""
    waiting, why_unfit = 0, ""
    enough = request.request.most * request.request.nodes * _node_cpus(cluster, request)
    for bucket in cluster.buckets.values():
        if queues.has_jobs(cluster, bucket):
            need = bucket.need
            why = _why_unfit(cluster, request, need)
            why_unfit = why_unfit or why
            cpus = need.cpus if need.nodes == 1 else max(need.cpus, _node_cpus(cluster, request))
            if not why:
                count = _count_jobs(cluster, bucket, 1 + enough // cpus)
                count = min([count, *(shared.free(cluster, name) // n for name, n in need.shared)])
                waiting += count * cpus * need.nodes
    return waiting, why_unfit


def _count_jobs(cluster: ClusterState, bucket: Bucket, most: int) -> int:
    """Those that could start, or at least `most` of them."""
    queued = (queues.job_at(cluster, sort_key) for sort_key in bucket.sort_keys)
    counts = Counter[GroupState | None]()
    for job in islice(filter(None, queued), most):
        counts[job.group] += job.count
    for of in cluster.ranges.values():
        if of.need == bucket.need and of.state == "queued":
            counts[of.group] += of.record.size()
    for group, count in counts.items():
        if group and group.record.max_running:
            counts[group] = max(0, min(count, group.record.max_running - group.placed))
    return counts.total()


def _node_cpus(cluster: ClusterState, request: PilotRecord) -> int:
    scaler = cluster.autoscalers.get(request.id)
    return scaler.total.cpus if scaler and scaler.total else request.request.agent.cpus or UNIT


def _stop_if_idle(
    cluster: ClusterState, request: PilotRecord, scaler: AutoscaleState, child: PilotRecord
) -> None:
    nodes = pilots.nodes_of(cluster, child)
    if not nodes or child.stop_mode:
        scaler.idle.pop(child.id, None)
        return
    scaler.total = nodes[0].total
    grants = sum(node.grants for node in nodes)
    if grants and not child.worked:
        child.worked, request.failures = True, 0
        pilots.record(cluster, child)
    # A job on several nodes has to wait for the last of them to join.
    is_awaited = pilots.nodes_to_come(child) and demand(cluster, request)[0]
    is_busy = is_awaited or any(node.attempts for node in nodes)
    if is_busy or scaler.idle.get(child.id, (-1, 0))[0] != grants:
        scaler.idle[child.id] = grants, cluster.now
        return
    # One that has too little time left for what waits would only keep its successor out.
    spent = child.worked and any(each.need.lasts_s(0) for each in cluster.unschedulable)
    spent = spent and nodes[0].ends_at is not None and demand(cluster, request)[0] > 0
    if spent or cluster.now - scaler.idle[child.id][1] >= request.request.idle_s:
        child.ran_out = not spent
        pilots.stop(cluster, child, "drain", "too little time left" if spent else "idle")


def _count_ended(
    cluster: ClusterState,
    request: PilotRecord,
    scaler: AutoscaleState,
    child: PilotRecord,
    waiting: bool,
) -> None:
    scaler.idle.pop(child.id, None)
    if child.worked:
        request.failures = 0
    elif child.blameless:
        scaler.not_before = cluster.now + _BACK_OFF_S
    elif child.state == "failed" or (waiting and child.ran_out):
        request.failures += 1
        why = child.reason if child.state == "failed" else "it could run no job that waits"
        scaler.last_failure = f"pilot {child.id}: {why}"
        scaler.not_before = cluster.now + _BACK_OFF_S * 2 ** (min(request.failures, 8) - 1)
    pilots.record(cluster, request)


def _scale(
    cluster: ClusterState, request: PilotRecord, scaler: AutoscaleState, waiting: int, unfit: str
) -> None:
    for child in pilots.children(cluster, request):
        if child.refusals and not waiting:
            pilots.stop(cluster, child, "drain", "no job waits any more")
    wanted, live = request.request, pilots.children(cluster, request)
    refused = next((child for child in live if child.refusals and not child.stop_mode), None)
    paused = request.failures >= MAX_FAILURES
    if not (paused or refused) and cluster.now >= scaler.not_before:
        node_cpus = _node_cpus(cluster, request)
        coming = sum(child.state == "pending" for child in live)
        nodes_coming = sum(map(pilots.nodes_to_come, live))
        # After a failure, one at a time until one works.
        most_coming = 1 if request.failures else wanted.most
        while len(live) < wanted.most and coming < most_coming:
            if nodes_coming * node_cpus >= waiting:
                break
            single = structs.replace(wanted, auto=False)
            live.append(PilotRecord(pilots.next_id(cluster), single, request.owner, request.id))
            pilots.add(cluster, live[-1])
            coming, nodes_coming = coming + 1, nodes_coming + wanted.nodes
    reason = f"a job waits that no such pilot could run: {unfit}" if unfit and not waiting else ""
    if request.failures:
        doing = f"paused after {request.failures} failures" if paused else "backing off"
        reason = f"{doing}: {scaler.last_failure}" if scaler.last_failure else request.reason
    if refused:
        reason = f"pilot {refused.id}: {refused.reason}"
    running = any(child.state == "running" for child in live)
    state = "failed" if paused and not live else "running" if running else "pending"
    pilots.set_state(cluster, request, state, reason)  # type: ignore[arg-type]
