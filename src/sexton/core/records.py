"""Turns the world's changes into records for the journal, and its records back into a world."""

from sexton.core import grants, jobs, ledger, queues
from sexton.core.events import Restored
from sexton.core.state import Attempt, Gang, Job, Lane, Node, Unsaved, World
from sexton.core.submit import Maker
from sexton.core.transitions import move
from sexton.model import resources
from sexton.model.pilots import FINAL_PILOT
from sexton.model.records import AttemptRecord, Changes, JobRecord, NodeRecord, Spec, Tally

# The fields that an attempt and its record have alike.
_COPIED = [name for name in AttemptRecord.__struct_fields__[5:] if name not in ("pids", "gang")]


def is_saved(world: World) -> bool:
    unsaved = world.unsaved
    return not (unsaved.entries or unsaved.attempts or unsaved.nodes or unsaved.pilots)


def pending(world: World) -> Changes:
    """They stay pending, and may grow, until `mark_saved`."""
    unsaved = world.unsaved
    live = world.attempts
    return Changes(
        world.last_job,
        world.last_attempt,
        unsaved.entries,
        [_job_record(job) for job in unsaved.new_jobs],
        [(job.id, _tally(world, job)) for job in unsaved.requeued.values() if job.id in world.jobs],
        unsaved.finals,
        [_attempt_record(each) for each in unsaved.attempts.values() if each.id in live],
        [each for each in unsaved.attempts if each not in live],
        [_node_record(node) for node in unsaved.nodes.values() if node.name in world.nodes],
        [name for name in unsaved.nodes if name not in world.nodes],
        [pilot for pilot in unsaved.pilots.values() if pilot.id in world.pilots],
        [each for each in unsaved.pilots if each not in world.pilots],
    )


def mark_saved(world: World) -> None:
    world.unsaved = Unsaved()


def _job_record(job: Job) -> JobRecord:
    spec = Spec(job.task, job.options, job.private)
    return JobRecord(job.id, job.owner, job.serial, job.name, job.context, spec)


def _tally(world: World, job: Job) -> Tally:
    current = world.attempts.get(job.attempt or 0)
    ranks = (current.gang.ranks if current.gang else [current]) if current else []
    return Tally(job.attempts - any(rank.began for rank in ranks), job.failures, job.losses)


def _attempt_record(each: Attempt) -> AttemptRecord:
    lane = each.lane
    return AttemptRecord(
        each.id, each.job_id, lane.node.name, lane.id, each.need, each.began, each.phase,
        each.devices, each.withdrawn, each.stopped_by, each.stopping, each.cause, each.killed,
        each.signals, lane.node.stuck.get(each.id, ()), each.gang.id if each.gang else None,
        each.outcome, each.culprit, each.lending, each.lent,
    )  # fmt: skip


def _node_record(node: Node) -> NodeRecord:
    return NodeRecord(
        node.offer, node.local, node.lease_s, node.presence, node.note, node.drain, node.written_off
    )


def on_restored(world: World, event: Restored) -> None:
    """Every lease begins anew: the time without a controller counts against nobody."""
    world.last_job, world.last_attempt = event.last_job, event.last_attempt
    world.ticked_at = world.now
    for saved in event.nodes:
        offer = saved.offer
        node = Node(
            offer.name, offer, resources.offered(offer), resources.offered(offer), saved.local
        )
        node.lease_s, node.note, node.drain = saved.lease_s, saved.note, saved.drain
        node.presence = "away" if saved.presence == "connected" else saved.presence
        node.written_off = saved.written_off
        world.nodes[node.name] = node
    world.pilots = {pilot.id: pilot for pilot in sorted(event.pilots, key=lambda each: each.id)}
    world.live_pilots = {k: v for k, v in world.pilots.items() if v.state not in FINAL_PILOT}
    make = Maker().make
    for each in event.jobs:
        what = (each.name, each.context, each.spec.task, each.spec.options, each.spec.private)
        job = make(each.id, each.owner, each.serial, *what)
        if tally := each.tally:
            job.attempts, job.failures, job.losses = tally.attempts, tally.failures, tally.losses
        jobs.admit(world, job)
    gangs = _restore_attempts(world, event.attempts)
    for job in world.jobs.values():
        if job.attempt is None and not job.waits:
            queues.enqueue(world, job)
    for gang in gangs:
        grants.review(world, gang)


def _restore_attempts(world: World, records: list[AttemptRecord]) -> list[Gang]:
    lanes: dict[int, Lane] = {}
    gangs: dict[int, Gang] = {}
    for saved in sorted(records, key=lambda each: each.id):
        node = world.nodes[saved.node]
        lane = lanes.setdefault(saved.lane, Lane(saved.lane, node, None))
        attempt = world.attempts[saved.id] = Attempt(saved.id, saved.job, None, lane, saved.need)
        for name in _COPIED:
            setattr(attempt, name, getattr(saved, name))
        if attempt.phase == "running" and saved.job not in world.jobs:
            attempt.phase = "housekeeping"  # a damaged journal; held until its node has spoken
        if saved.gang is not None:
            attempt.gang = gangs.setdefault(saved.gang, Gang(saved.gang))
            attempt.gang.ranks.append(attempt)
        if attempt.lending != bool(attempt.lent):
            world.lenders[attempt.id] = attempt
        if saved.pids:
            node.stuck[attempt.id] = saved.pids
        if attempt.phase != "released":
            if not lane.attempts:
                ledger.hold(world, attempt)
            lane.attempts.append(attempt)
            node.attempts[attempt.id] = attempt
    for attempt in world.attempts.values():
        ranks = attempt.gang.ranks if attempt.gang else [attempt]
        if attempt is ranks[0] and any(rank.phase == "running" for rank in ranks):
            _resume(world, world.jobs[attempt.job_id], ranks)
    return list(gangs.values())


def _resume(world: World, job: Job, ranks: list[Attempt]) -> None:
    job.attempt = ranks[0].id
    for rank in ranks:
        rank.job = job
    if any(rank.began for rank in ranks):
        job.attempts += 1
        move(world, job, "start")
    stuck = any(rank.phase == "running" and rank.id in rank.lane.node.stuck for rank in ranks)
    if stuck or any(rank.stopping and (rank.cause or not rank.gang) for rank in ranks):
        move(world, job, "stop")
    if stuck:
        move(world, job, "stick")
