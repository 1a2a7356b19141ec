"""Turns the state's changes into records for the journal, and its records back into a state."""

from sexton.core import actors, grants, groups, jobs, ladders, ledger, nodes, queues, ranges, values
from sexton.core.state import Attempt, ClusterState, Gang, JobState, Lane, NodeState, Unsaved
from sexton.core.submit import JobFactory
from sexton.core.transitions import move
from sexton.model import records as stored
from sexton.model import resources
from sexton.model.pilots import FINAL_PILOT
from sexton.model.tasks import Call

# The fields that an attempt and its record have alike.
_COPIED = set(stored.AttemptRecord.__struct_fields__[5:]) - {"pids", "gang"}


def is_saved(cluster: ClusterState) -> bool:
    unsaved = cluster.unsaved
    return not (
        unsaved.entries or unsaved.attempts or unsaved.nodes or unsaved.pilots or unsaved.groups
        or unsaved.ranges or unsaved.range_parts
    )  # fmt: skip


def pending_groups(cluster: ClusterState) -> stored.GroupChanges | None:
    unsaved = cluster.unsaved
    if not unsaved.groups:
        return None
    changed = [(groups.record_of(group), bool(group.live)) for group in unsaved.groups]
    return stored.GroupChanges(changed, unsaved.positions)


def pending(cluster: ClusterState) -> stored.Changes:
    """They stay pending, and may grow, until `mark_saved`."""
    unsaved = cluster.unsaved
    live = cluster.attempts
    return stored.Changes(
        cluster.last_job,
        cluster.last_attempt,
        unsaved.entries,
        [jobs.record_of(job) for job in unsaved.new_jobs],
        [
            (job.id, _attempt_counts(cluster, job))
            for job in unsaved.requeued.values()
            if job.id in cluster.jobs
        ],
        unsaved.finals,
        [_attempt_record(each) for each in unsaved.attempts.values() if each.id in live],
        [each for each in unsaved.attempts if each not in live],
        [_node_record(node) for node in unsaved.nodes.values() if node.name in cluster.nodes],
        [name for name in unsaved.nodes if name not in cluster.nodes],
        [pilot for pilot in unsaved.pilots.values() if pilot.id in cluster.pilots],
        [each for each in unsaved.pilots if each not in cluster.pilots],
        [each.record for first, each in unsaved.ranges.items() if first in cluster.ranges],
        [first for first in unsaved.ranges if first not in cluster.ranges],
        list(unsaved.replacements.values()),
        unsaved.adoptions,
        unsaved.outputs,
        unsaved.call_ranges,
        [
            stored.RangePart(job.id, job.count, job.options.group, job.position)
            for job in unsaved.range_parts.values()
        ],
    )


def mark_saved(cluster: ClusterState) -> None:
    for group in cluster.unsaved.groups:
        if not group.live:
            del cluster.groups[group.record.name]
    cluster.unsaved = Unsaved()


def _attempt_counts(cluster: ClusterState, job: JobState) -> stored.AttemptCounts:
    current = cluster.attempts.get(job.attempt or 0)
    ranks = (current.gang.ranks if current.gang else [current]) if current else []
    ended = job.attempts - any(rank.began for rank in ranks)
    return stored.AttemptCounts(
        ended, job.failures, job.losses, job.memory_steps, job.timeout_steps
    )


def _attempt_record(each: Attempt) -> stored.AttemptRecord:
    lane = each.lane
    return stored.AttemptRecord(
        each.id, each.job_id, lane.node.name, lane.id, each.need, each.began, each.phase,
        each.devices, each.withdrawn, each.stopped_by, each.stopping, each.cause, each.killed,
        each.signals, lane.node.stuck.get(each.id, ()), each.gang.id if each.gang else None,
        each.outcome, each.decides, each.lending, each.lent, each.count,
    )  # fmt: skip


def _node_record(node: NodeState) -> stored.NodeRecord:
    return stored.NodeRecord(
        node.info, node.local, node.lease_s, node.presence, node.note, node.drain,
        node.presumed_lost, node.drained_by,
    )  # fmt: skip


def on_restored(cluster: ClusterState, event: stored.Snapshot) -> None:
    """Every lease begins anew: the time without a controller counts against nobody."""
    cluster.last_job, cluster.last_attempt = event.last_job, event.last_attempt
    cluster.ticked_at = cluster.now
    for saved in event.nodes:
        info = saved.info
        total = resources.offered(info)
        node = NodeState(info.name, info, total, resources.copy(total), saved.local)
        node.lease_s, node.note, node.drain = saved.lease_s, saved.note, saved.drain
        node.presence = "away" if saved.presence == "connected" else saved.presence
        node.presumed_lost, node.drained_by = saved.presumed_lost, saved.drained_by
        cluster.nodes[node.name] = node
    cluster.pilots = {pilot.id: pilot for pilot in sorted(event.pilots, key=lambda each: each.id)}
    cluster.live_pilots = {k: v for k, v in cluster.pilots.items() if v.state not in FINAL_PILOT}
    for group in event.groups:
        groups.load(cluster, group)
    cluster.unsaved.groups.clear()
    for record in event.ranges:
        ranges.add(cluster, record, cluster.groups[record.pattern.spec.options.group or ""])
    factory = JobFactory(cluster)
    for each in event.jobs:
        jobs.add(cluster, _restore_job(cluster, factory, each))
    gangs = _restore_attempts(cluster, event.attempts)
    for job_id in sorted(set().union(*cluster.children.values())):  # parents first
        queues.follow_parent(cluster, cluster.jobs[job_id])
    for job in cluster.jobs.values():
        if type(job.task) is Call and job.task.jobs:
            values.register(cluster, job, waits=False)
        if job.attempt is None and not job.waits:
            queues.enqueue(cluster, job)
    for of in cluster.ranges.values():
        ranges.register(cluster, of)
        ranges.resume(cluster, of)
    for gang in gangs:
        grants.review(cluster, gang)
    nodes.find_shortest_lease(cluster)


def _restore_job(cluster: ClusterState, factory: JobFactory, saved: stored.JobRecord) -> JobState:
    spec = saved.spec
    what = (saved.name, saved.context, spec.task, spec.options, spec.private)
    job = factory.make(saved.id, saved.owner, saved.serial, *what)
    job.group = cluster.groups.get(spec.options.group or "")
    job.position, job.params, job.origin = saved.position, saved.params, saved.origin
    job.submitted_at = spec.submitted_at
    if counts := saved.counts:
        job.attempts, job.failures, job.losses = counts.attempts, counts.failures, counts.losses
        for _ in range(counts.memory_steps):
            ladders.climb(job, "memory")
        for _ in range(counts.timeout_steps):
            ladders.climb(job, "timeout")
    return job


def _restore_attempts(cluster: ClusterState, records: list[stored.AttemptRecord]) -> list[Gang]:
    lanes: dict[int, Lane] = {}
    gangs: dict[int, Gang] = {}
    for saved in sorted(records, key=lambda each: each.id):
        node = cluster.nodes[saved.node]
        lane = lanes.setdefault(saved.lane, Lane(saved.lane, node, None))
        attempt = cluster.attempts[saved.id] = Attempt(saved.id, saved.job, None, lane, saved.need)
        for name in _COPIED:
            setattr(attempt, name, getattr(saved, name))
        if saved.need.warm:
            lane.is_reserved, attempt.is_warm = True, attempt.phase == "housekeeping"
        if attempt.phase == "running" and saved.job not in cluster.jobs:
            attempt.phase = "housekeeping"  # a damaged journal; held until its node has spoken
        if saved.gang is not None:
            attempt.gang = gangs.setdefault(saved.gang, Gang(saved.gang))
            attempt.gang.ranks.append(attempt)
        if attempt.lending != bool(attempt.lent):
            cluster.lenders[attempt.id] = attempt
        if saved.pids:
            node.stuck[attempt.id] = saved.pids
        if attempt.phase != "released":
            if not lane.attempts:
                ledger.hold(cluster, attempt)
            lane.attempts.append(attempt)
            lane.extra += attempt.count - 1
            node.attempts[attempt.id] = attempt
    for attempt in cluster.attempts.values():
        ranks = attempt.gang.ranks if attempt.gang else [attempt]
        if attempt is ranks[0] and any(rank.phase == "running" for rank in ranks):
            _resume(cluster, cluster.jobs[attempt.job_id], ranks)
    return list(gangs.values())


def _resume(cluster: ClusterState, job: JobState, ranks: list[Attempt]) -> None:
    job.attempt = ranks[0].id
    if job.options.actor:
        actors.state_of(cluster, job.options.actor).lane = ranks[0].lane
    if job.group:
        groups.on_placed(cluster, job.group, job.count)
    for rank in ranks:
        rank.job = job
    if any(rank.began for rank in ranks):
        job.attempts += 1
        move(cluster, job, "start")
    stuck = any(rank.phase == "running" and rank.id in rank.lane.node.stuck for rank in ranks)
    if stuck or any(rank.stopping and (rank.cause or not rank.gang) for rank in ranks):
        move(cluster, job, "stop")
    if stuck:
        move(cluster, job, "stick")
