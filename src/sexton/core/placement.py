"""Decides which job goes where.

Jobs are tried in the order of `queues`. A job takes free resources if there are any. If not, and if
such jobs are short, it joins the end of a lane of like jobs. Otherwise it is blocked.

Later jobs may overtake a blocked one, but only while the attempts that were already running when it
was blocked would keep it waiting anyway. Once those have ended, the node is reserved for it. So it
waits for one generation of later jobs at most, and no job needs to say how long it will take.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice

from msgspec import structs

from sexton.core import (
    actors,
    call_ranges,
    gangs,
    groups,
    lanes,
    ledger,
    queues,
    ranges,
    shared,
    warm,
)
from sexton.core.events import Place
from sexton.core.state import (
    ActorState,
    Attempt,
    Bucket,
    ClusterState,
    Gang,
    JobState,
    Lane,
    NodeState,
)
from sexton.model import resources
from sexton.model.resources import Requirements, Resources
from sexton.model.tasks import Call, CallRange, kind_of
from sexton.protocol.agent import Assign

# Past this many different needs that are blocked, no more gaps are looked for.
MAX_BLOCKED = 32


def suits(cluster: ClusterState, need: Requirements, node: NodeState) -> bool:
    """Whatever the node has free."""
    return (
        (need.node is None or need.node == node.name)
        and need.can_load_on(node.info.python, node.local)
        and (node.ends_at is None or node.has_time(need, cluster.now))
    )


def could_run(cluster: ClusterState, need: Requirements, node: NodeState) -> bool:
    return node.open and resources.fits(need, node.total) and suits(cluster, need, node)


def _capable_nodes(cluster: ClusterState, need: Requirements) -> Iterator[NodeState]:
    return filter(partial(could_run, cluster, need), cluster.nodes.values())


def _enough_of(
    cluster: ClusterState, need: Requirements, nodes: Iterable[NodeState]
) -> list[NodeState]:
    """The first that go together, and are as many as the job needs. Or else none."""
    if need.nodes == 1 or gangs.may_span_pilots(cluster, need, _capable_nodes(cluster, need)):
        found = list(islice(nodes, need.nodes))
    else:
        found = gangs.largest_set(nodes, need.nodes)
    return found if len(found) == need.nodes else []


def _can_be_met(cluster: ClusterState, bucket: Bucket) -> bool:
    """The answer holds until a node opens or closes, unless time may run out for it."""
    need = bucket.need
    may_expire = (need.time_s or need.grace_s) and cluster.live_pilots
    if bucket.met_in_epoch == cluster.epoch and not may_expire:
        return True
    capable = _capable_nodes(cluster, need)
    return not shared.why_never(cluster, need) and bool(_enough_of(cluster, need, capable))


def has_work(cluster: ClusterState) -> bool:
    return bool(
        cluster.bucket_heap or cluster.holding_groups or cluster.due_ranges or cluster.due_actors
    )


def on_place(cluster: ClusterState, _: Place) -> None:
    while cluster.due_actors:
        _place_calls(cluster, cluster.due_actors.popitem()[0])
    ranges.make_due(cluster)
    if cluster.holding_groups:
        groups.release_held(cluster)
    # A job that was let go may have no node to run on, and must not keep the next one back.
    while not _place_queued(cluster) and groups.release_held(cluster):
        pass


def _place_calls(cluster: ClusterState, actor: ActorState) -> None:
    if not (lane := actors.open_lane(cluster, actor)):
        return
    assert lane.lane_key and actor.serving
    ahead, depth = len(lane.attempts) - lane.exited, max(2, lanes.depth(cluster, lane.lane_key))
    for _ in range(depth - ahead if 2 * ahead <= depth else 0):
        if not (job := actors.next_call(cluster, actor)):
            return
        _assign(cluster, job, lane, follows=actor.serving.id)
        if job.group:
            groups.on_placed(cluster, job.group)


def _place_queued(cluster: ClusterState) -> bool:
    """Returns whether some job is blocked."""
    blocked: list[Bucket] = []
    while len(blocked) < MAX_BLOCKED and (bucket := queues.take_bucket(cluster)):
        job = _place_bucket(cluster, bucket, blocked)
        if job is None:
            queues.put_back(cluster, bucket)
            ranges.make_due(cluster)
        elif _can_be_met(cluster, bucket):
            bucket.met_in_epoch = cluster.epoch
            if bucket.blocked_key != job.sort_key:
                bucket.blocked_key, bucket.last_older_attempt = job.sort_key, cluster.last_attempt
                bucket.blocked_at = cluster.now
            blocked.append(bucket)
            if cluster.warm_lanes:
                warm.make_way(cluster, bucket, partial(could_run, cluster, bucket.need))
            if not cluster.with_free_cpus:
                break
        else:
            cluster.unschedulable[bucket] = None
    for bucket in blocked:
        queues.put_back(cluster, bucket)
    return bool(blocked)


def _place_bucket(cluster: ClusterState, bucket: Bucket, blocked: list[Bucket]) -> JobState | None:
    """Returns the job that did not fit, or None if it is another's turn."""
    while job := queues.first(cluster, bucket):
        group = job.group
        if group and groups.is_full(group):
            queues.take_first(bucket)
            groups.hold(cluster, group, job)
            continue
        if not _place(cluster, job, blocked):
            return job
        queues.pop_first(cluster, bucket)
        if group:
            groups.on_placed(cluster, group, job.count)
            if job.id in cluster.last_made:
                cluster.due_ranges[cluster.last_made.pop(job.id)] = None
                break
    return None


def _with_room(cluster: ClusterState, job: JobState, blocked: list[Bucket]) -> Iterator[NodeState]:
    """The nodes on which the job could start now, the best first."""
    need, short = job.need, []
    if need.shared and (shared.lacking(cluster, need) or _is_shared_saved(cluster, need, blocked)):
        return
    candidates: Iterable[NodeState] = cluster.with_free_cpus.values()
    if job.near and (near := cluster.with_free_cpus.get(job.near[1])):
        candidates = chain([near], (each for each in candidates if each is not near))
    for node in candidates:
        if (
            resources.fits(need, node.free)
            and suits(cluster, need, node)
            and not (blocked and any(_is_reserved(cluster, node, each, need) for each in blocked))
        ):
            if node.shortage:
                short.append(node)
            else:
                yield node
    yield from short


def _place(cluster: ClusterState, job: JobState, blocked: list[Bucket]) -> bool:
    need, options = job.need, job.options
    if need.warm and _join_warm(cluster, job, blocked, only_idle=True):
        return True
    if need.nodes > 1:
        if nodes := _enough_of(cluster, need, _with_room(cluster, job, blocked)):
            _assign_gang(cluster, job, nodes)
        return bool(nodes)
    node = next(_with_room(cluster, job, blocked), None) if cluster.with_free_cpus else None
    if need.warm and node:
        _assign(cluster, job, warm.open_lane(cluster, node, (0, Call, need, (), False)))
    if need.warm:
        return bool(node) or _join_warm(cluster, job, blocked, only_idle=False)
    lane_key = (job.context.id, kind_of(job.task), need, options.env, options.may_rerun)
    # Behind a job that fails, the next in its lane would start before its group could be stopped.
    may_stop_group = job.group and job.group.record.max_fails
    is_alone = options.files or options.fetch or options.is_actor or may_stop_group
    is_alone = is_alone or options.pin or options.mpi
    if node:
        alone = is_alone or need.gpus or node.info.hooks
        lane = Lane(cluster.last_attempt + 1, node, None if alone else lane_key)
        _keep_first(cluster, job, 1)  # so that each free slot gets one, should they be long
        _assign(cluster, job, lane)
        lanes.mark_refillable(cluster, lane)
        return True
    if blocked or is_alone:
        return False
    following = lanes.with_room(cluster, lane_key) or _reuse_exited_lane(cluster, need)
    if following:
        following.lane_key = lane_key
        cluster.exited_lanes.pop(following, None)
        if job.count > 1:
            is_limited = job.group and job.group.record.max_running
            is_timed = need.time_s and following.node.ends_at
            most = lanes.calls_to_add(cluster, lane_key)
            _keep_first(cluster, job, 1 if is_limited or is_timed else most)
        _assign(cluster, job, following)
    return following is not None


def _keep_first(cluster: ClusterState, job: JobState, count: int) -> None:
    """The other calls of its range stay in the queue."""
    if job.count > count:
        queues.enqueue_behind(cluster.buckets[job.need], call_ranges.split(cluster, job, count))


def _join_warm(
    cluster: ClusterState, job: JobState, blocked: list[Bucket], *, only_idle: bool
) -> bool:
    need = job.need
    lane_key = (0, Call, need, (), False)
    if not only_idle and job.group and job.group.record.max_fails:
        return False
    for lane in cluster.warm_lanes.get(lane_key, ()):
        if (lane.idle_at is not None) != only_idle or not suits(cluster, need, lane.node):
            continue
        overdue = (each for each in blocked if warm.is_overdue(cluster, lane, each))
        if blocked and any(
            _is_reserved(cluster, lane.node, each, need) or _is_shared_saved(cluster, need, [each])
            for each in overdue
        ):
            continue
        if (
            warm.take_idle(cluster, lane, need)
            if only_idle
            else warm.has_room(cluster, lane, lane_key)
        ):
            _assign(cluster, job, lane, follows=lane.id)
            return True
    return False


def _reuse_exited_lane(cluster: ClusterState, need: Requirements) -> Lane | None:
    """A lane that only waits for reports may go on with any job that its grant covers."""
    for lane in cluster.exited_lanes:
        held = lane.attempts[-1].need
        granted = Resources(held.cpus, [], dict(held.counts))
        is_covered = resources.fits(need, granted) and need.shared == held.shared
        if is_covered and suits(cluster, need, lane.node):
            lanes.close(cluster, lane)

            return lane
    return None


def _is_reserved(
    cluster: ClusterState, node: NodeState, blocked: Bucket, later: Requirements
) -> bool:
    need = blocked.need
    if not (resources.fits(need, node.total) and suits(cluster, need, node)):
        return False
    # To take only what is to spare does no harm.
    counts = dict(need.counts)
    if (
        node.free.cpus - later.cpus >= need.cpus
        and not (later.gpus and need.gpus)
        and not (later.pinned and need.pinned)
        and all(node.free.counts[name] - n >= counts.get(name, 0) for name, n in later.counts)
    ):
        return False
    if not (_is_clear(node, blocked) and shared.is_clear(cluster, blocked)):
        return False
    return need.nodes == 1 or _has_clear_nodes(cluster, blocked)


def _is_shared_saved(cluster: ClusterState, later: Requirements, blocked: list[Bucket]) -> bool:
    return any(
        shared.takes_from(cluster, later, each.need)
        and shared.is_clear(cluster, each)
        and _has_clear_nodes(cluster, each)
        for each in blocked
    )


def _has_clear_nodes(cluster: ClusterState, blocked: Bucket) -> bool:
    clear = (each for each in _capable_nodes(cluster, blocked.need) if _is_clear(each, blocked))
    return bool(_enough_of(cluster, blocked.need, clear))


def _is_clear(node: NodeState, blocked: Bucket) -> bool:
    """The job would fit, but for those that overtook it."""
    rest = resources.copy(node.total)
    for attempt in node.attempts.values():
        if attempt.granted and attempt.id <= blocked.last_older_attempt:
            resources.add(rest, attempt.need, attempt.devices, -1)
    return resources.fits(blocked.need, rest)


def _assign_gang(cluster: ClusterState, job: JobState, nodes: list[NodeState]) -> None:
    gang = Gang(cluster.last_attempt + 1)
    hosts = tuple(node.info.agent.machine[0] for node in nodes)
    slurm_names = tuple(filter(None, (node.info.slurm_name for node in nodes)))
    for node in nodes:
        lane = Lane(cluster.last_attempt + 1, node, None)
        _assign(cluster, job, lane, gang, (hosts, slurm_names))
    job.attempt = gang.id


def _assign(
    cluster: ClusterState,
    job: JobState,
    lane: Lane,
    gang: Gang | None = None,
    names: tuple[tuple[str, ...], tuple[str, ...]] = ((), ()),
    follows: int = 0,
) -> None:
    node, need = lane.node, job.need
    job.attempt = cluster.last_attempt + 1
    cluster.last_attempt += job.count
    attempt = Attempt(job.attempt, job.id, job, lane, need)
    cluster.attempts[attempt.id] = node.attempts[attempt.id] = attempt
    cluster.unsaved.attempts[attempt.id] = attempt
    assign = Assign(
        attempt.id, lane.id, job.id, job.attempts + 1, job.context.id, job.task, job.options
    )
    if type(job.task) is CallRange:
        assign.task, attempt.count = structs.replace(job.task, params=[]), job.count
        lane.extra += job.count - 1
    if follows or job.values:
        assign.follows, assign.values = follows, job.values
    if need.gpus:
        devices = lane.attempts[0].devices if follows else resources.choose_devices(need, node.free)
        assign.devices = attempt.devices = devices
    if gang:
        attempt.gang, assign.rank = gang, len(gang.ranks)
        assign.hosts, assign.slurm_names = names
        gang.ranks.append(attempt)
    if not lane.attempts:
        ledger.grant(cluster, attempt)
    lane.attempts.append(attempt)
    cluster.send(node, assign, job.context)
