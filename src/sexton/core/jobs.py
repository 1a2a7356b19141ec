"""Adds a job to the state, queues it again, and ends it."""

from sexton.core import actors, call_ranges, dependencies, groups, queues, unmade, values
from sexton.core.events import Supplied, ToClientEffect
from sexton.core.state import ClusterState, JobState, RangeState, Waiter
from sexton.core.transitions import Move, move
from sexton.model.jobs import Final, Outcome, Reason
from sexton.model.records import EventRecord, JobRecord, JobSpec
from sexton.model.tasks import values_of
from sexton.protocol.client import Changed


def add(cluster: ClusterState, job: JobState) -> None:
    options = job.options
    if options.after or options.after_any or options.after_groups:
        dependencies.register(cluster, job, job.id, options)
    cluster.jobs[job.id] = job
    cluster.counts[job.state] += job.count
    if job.count > 1:
        cluster.call_ranges.append(job.id)
    if job.group:
        groups.count_live(job.group, job.position, job.state, job.count)
    if options.key is not None:
        cluster.keys[options.key] = job.id
    if options.stdout or options.stderr:
        cluster.output_paths |= dict.fromkeys(options.output_paths(), job.id)
    if options.parent:
        cluster.children.setdefault(options.parent, set()).add(job.id)
    if options.actor:
        actors.add_call(cluster, job)
    queues.add(cluster, job)


def admit(cluster: ClusterState, job: JobState) -> None:
    """For one that has just been added."""
    if job.waits:
        notify_owner(cluster, job)
    else:
        queues.enqueue(cluster, job)


def record_of(job: JobState) -> JobRecord:
    spec = JobSpec(job.task, job.options, job.private, job.submitted_at)
    row = job.position, job.params, job.origin
    return JobRecord(job.id, job.owner, job.serial, job.name, job.context, spec, None, *row)


def news_of(cluster: ClusterState, job: JobState, pids: tuple[int, ...] = ()) -> Changed:
    attempt = cluster.attempts.get(job.attempt) if job.attempt and job.state != "queued" else None
    node = attempt.lane.node.name if attempt else None
    return Changed(job.id, job.state, pids, job.attempts, node, job.count)


def notify_owner(cluster: ClusterState, job: JobState, pids: tuple[int, ...] = ()) -> None:
    cluster.effects.append(ToClientEffect(job.owner, news_of(cluster, job, pids)))


def requeue(cluster: ClusterState, job: JobState) -> None:
    was, job.attempt = job.state, None
    if job.group:
        job.group.placed -= job.count
    move(cluster, job, "requeue")
    if job.options.actor:
        actors.add_call(cluster, job)
    queues.enqueue(cluster, job)
    if was != job.state:
        notify_owner(cluster, job)


def end(
    cluster: ClusterState,
    job: JobState,
    how: Move,
    reason: Reason | None,
    outcome: Outcome,
    node: str | None = None,
) -> None:
    _end(cluster, job, how, reason, outcome, node)
    if job.id in cluster.dependants:
        if job.id in cluster.argument_jobs and job.state == "done":
            handed = values_of(outcome)
            for waiter, _ in cluster.dependants[job.id]:
                if isinstance(waiter, JobState) and values.takes(waiter, job.id):
                    values.give(cluster, waiter, job.id, handed, node)
        _pass_on(cluster, [job])


def on_supplied(cluster: ClusterState, event: Supplied) -> None:
    job = cluster.jobs.get(event.job)
    if job is None or job.values is None:
        return
    values.give(cluster, job, event.of, event.values, event.node)
    if lacking := cluster.lacking.get(job.id):
        lacking.discard(event.of)
        if not lacking:
            del cluster.lacking[job.id]
            _release(cluster, [(job, True)], None)


def fail_calls_of_ended_actors(cluster: ClusterState) -> None:
    """Those that are on its node end as that reports them."""
    while cluster.ended_actors:
        actor = cluster.ended_actors.popitem()[0]
        outcome = actors.end_of(cluster, actor.id)
        while calls := actors.first_calls(cluster, actor):
            end(cluster, calls[0], "fail", outcome.reason, outcome)
        cluster.actors.pop(actor.id, None)
        cluster.due_actors.pop(actor, None)


def _pass_on(cluster: ClusterState, ended: list[JobState]) -> None:
    for earlier in ended:
        if waiters := cluster.dependants.pop(earlier.id, None):
            failure = None if earlier.state == "done" else dependencies.job_not_done(earlier.id)
            ended += _release(cluster, waiters, failure)


def open_gates(cluster: ClusterState) -> None:
    while cluster.due_gates:
        group, gate = cluster.due_gates.pop()
        if not gate.live and group.gates.get(gate.record.size) is gate:
            del group.gates[gate.record.size]
            cluster.unsaved.groups[group] = None
            count = gate.record.not_done
            failure = dependencies.group_not_done(group.record.name, count) if count else None
            _pass_on(cluster, _release(cluster, gate.waiters, failure))


def _release(
    cluster: ClusterState, waiters: list[tuple[Waiter, bool]], failure: Outcome | None
) -> list[JobState]:
    """One thing that they wait for is over. Returns the jobs that fail of it."""
    failed = []
    for waiter, must_be_done in waiters:
        if not dependencies.is_waiting(cluster, waiter):
            continue
        waiter.waits -= 1
        if isinstance(waiter, RangeState):
            if failure and must_be_done:
                unmade.end_all(cluster, waiter, failure)
            if not waiter.waits:
                unmade.set_ready(cluster, waiter)
        elif failure and must_be_done:
            _end(cluster, waiter, "fail", "dependency", failure, None)
            failed.append(waiter)
        elif not waiter.waits:
            move(cluster, waiter, "ready")
            queues.enqueue(cluster, waiter)
            notify_owner(cluster, waiter)
    return failed


def _end(
    cluster: ClusterState,
    job: JobState,
    how: Move,
    reason: Reason | None,
    outcome: Outcome,
    node: str | None,
) -> None:
    move(cluster, job, how)
    del cluster.jobs[job.id]
    if job.count > 1:
        call_ranges.unlist(cluster, job)
    key = job.options.key
    if key is not None and cluster.keys.get(key) == job.id:
        del cluster.keys[key]
    if job.group:
        groups.on_ended(cluster, job.group, job)
        if job.id in cluster.last_made:
            cluster.due_ranges[cluster.last_made.pop(job.id)] = None
    for path in job.options.output_paths() if cluster.output_paths else ():
        if cluster.output_paths.get(path) == job.id:
            del cluster.output_paths[path]
    if parent := job.options.parent:
        cluster.children[parent].discard(job.id)
        if not cluster.children[parent]:
            del cluster.children[parent]
    queues.remove(cluster, job)
    final = Final(job.id, job.state, reason, job.attempts, outcome, node, job.count)
    cluster.unsaved.finals.append(final)
    if job.values is not None:
        values.release(cluster, job)
    if job.options.actor:
        actors.mark_due(cluster, job.options.actor)
    elif job.options.is_actor:
        actors.on_life_ended(cluster, job, final)
    if outcome.values is None:  # or else one entry has all the events of these calls
        detail = {"reason": reason} if reason else None
        cluster.log(EventRecord(job.state, job.id, None, None, detail, job.count))
    cluster.effects.append(ToClientEffect(job.owner, final))
